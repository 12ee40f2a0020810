"""The code in the manual runs, and its links lead somewhere."""

import re
import shlex
from itertools import filterfalse

import pytest

from tests.support import ROOT, run

PAGES = {path.name: path for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def is_a_file(block):
    """The files of the example backend begin with their names."""
    return re.match(r"# \w+\.(py|toml)\n", block)


@pytest.mark.parametrize("page", [page for page in sorted(PAGES) if blocks(page, "python")])
def test_the_python_of_a_page(tmp_path, page):
    run(["-c", "\n".join(filterfalse(is_a_file, blocks(page, "python")))], 2, cwd=tmp_path)


def test_the_commands(tmp_path):
    for line in blocks("command-line.md", "sh")[0].splitlines():
        launcher, _, arguments = line.partition("dosna-like ")
        ranks = launcher and int(launcher.split()[-1])
        run(["-m", "dosna_like", *shlex.split(arguments)], ranks, cwd=tmp_path)
    assert (tmp_path / "smooth.png").exists()


def test_the_example_backend_installs_and_conforms(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for text in filter(is_a_file, blocks("architecture.md", "(?:python|toml)")):
        (source / text.split()[1]).write_text(text)
    assert len((source / "npy_backend.py").read_text().splitlines()) < 100
    run(["-m", "pip", "install", "--no-index", "--no-build-isolation", "--target", site, source])
    suite = (source / "test_npy_backend.py").read_text()
    (tmp_path / "test_npy_backend.py").write_text(f"{suite}    examples = 5\n")
    for ranks in (None, 2):
        command = [*["-m", "mpi4py"] * bool(ranks), "-m", "pytest", "-q", "test_npy_backend.py"]
        assert " passed" in run(command, ranks, {"PYTHONPATH": str(site)}, cwd=tmp_path).stdout


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links(page):
    text = PAGES[page].read_text()
    for target, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = PAGES[page].parent / (target or page)
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), anchor
    for example in re.findall(r"`(scripts/examples/\S+?)`", text):  # A site cannot link to these.
        assert (ROOT / example).exists()


def test_the_reference_is_that_of_the_docstrings():
    """scripts/reference writes it anew."""
    assert run([ROOT / "scripts/reference.py"]).stdout == PAGES["reference.md"].read_text()
