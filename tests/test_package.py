"""What is installed, what is public, and what a process loads."""

import argparse
import collections
import configparser
import importlib
import inspect
import re
import shutil
from pathlib import Path

import yaml

from dosna_like._cli import parser
from support import ROOT, finish, run, script, start

PUBLIC = ["dosna_like", "dosna_like.ndimage", "dosna_like.storage", "dosna_like.testing"]
MADE_BY_US = ["Batch", "Dataset", "Expression", "Pool", "Ranks"]
FILTERING = """
    from dosna_like import ndimage
    from dosna_like.ndimage import _kernel
    pool = dn.Cluster("m", backend="memory").create_pool("p")
    smooth = ndimage.gaussian_filter(pool.create_dataset("x", (8, 64), fillvalue=2, chunks=4), "y", 1)
    assert np.allclose(smooth[:], 2)
    kernels = _kernel.passes(*[smooth.dtype] * 2), _kernel.planes(*[smooth.dtype] * 3)
    dn.pprint(sum(sum(kernel.stats.cache_hits.values()) for kernel in kernels), dn.__file__)
"""


def signature(function):
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def members(name, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("dosna_like")]
    names = {each for base in own for each in (*vars(base), *inspect.get_annotations(base))}
    yield f"{name}: {', '.join(base.__name__ for base in kind.__mro__ if base not in own)}"
    if "__init__" in names and kind.__name__ not in MADE_BY_US:
        yield name + signature(kind)
    for member in sorted(names):
        value = getattr(kind, member, None)
        if not member.startswith(("_", "test_")):
            callable_ = inspect.isfunction(value) or inspect.ismethod(value)
            yield f"{name}.{member}{signature(value) if callable_ else ''}"


def commands(command):
    yield " ".join(
        [command.prog, *(n for each in command._actions for n in each.option_strings or [each.dest])]
    )
    for action in command._actions:
        if isinstance(action, argparse._SubParsersAction):
            for inner in action.choices.values():
                yield from commands(inner)


def surface():
    for module in map(importlib.import_module, PUBLIC):
        for name in module.__all__:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            yield from members(full, value) if inspect.isclass(value) else [full + signature(value)]
    yield from commands(parser.build())


def test_the_public_surface_is_the_promised_one():
    """A line of that file may gain optional arguments. None may go."""
    assert list(surface()) == (ROOT / "tests/data/public.txt").read_text().splitlines()


def test_the_list_of_packages_is_complete():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    found = {
        ".".join(path.parent.relative_to(base).parts)
        for base in (ROOT, ROOT / "backends")
        for path in base.glob("dosna_like*/**/*.py")
    }
    assert set(setup["options"]["packages"].split()) == found


def test_no_two_modules_or_classes_share_a_name():
    paths = [path for base in (ROOT, ROOT / "backends") for path in base.glob("dosna_like*/**/*.py")]
    modules = [path.stem.strip("_") for path in paths if path.stem != "__init__"]
    classes = [
        name.strip("_") for path in paths for name in re.findall(r"^class (\w+)", path.read_text(), re.M)
    ]
    for names in (modules, classes):
        assert [name for name, count in collections.Counter(names).items() if count > 1] == []


def test_importing_and_help_load_nothing_heavy():
    code = """
        from dosna_like import ndimage
        from dosna_like._cli import main
        try:
            main(["--help"])
        finally:
            heavy = "awkward botocore hdf5plugin matplotlib mpi4py mrcfile numba pandas pyarrow scipy"
            print(sorted(sys.modules.keys() & {*heavy.split(), "tifffile", "torch", "zarr"}))
    """
    assert run(code).stdout.endswith("\n[]\n")


def test_the_kernels_are_cached_when_jobs_start_at_once(tmp_path):
    env = {"NUMBA_CACHE_DIR": str(tmp_path)}
    for done in map(finish, [start(script(FILTERING), 2, env), start(script(FILTERING), None, env)]):
        assert done.returncode == 0, done.stderr
    assert run(FILTERING, None, env).stdout.startswith("2 ")


def test_filters_work_where_no_cache_can_be_written(tmp_path):
    """Files stand where the folders would be made, since permissions do not stop root."""
    shutil.copytree(
        ROOT / "dosna_like", tmp_path / "dosna_like", ignore=shutil.ignore_patterns("__pycache__")
    )
    blocked = tmp_path / "dosna_like/ndimage/__pycache__"
    blocked.touch()
    env = dict.fromkeys(["NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"], str(blocked))
    hits, origin = run(FILTERING, None, env, cwd=tmp_path).stdout.split()
    assert hits == "0" and Path(origin).is_relative_to(tmp_path)


def test_the_compose_file_launches_on_hosts_that_it_defines():
    services = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]
    command = services["launcher"]["command"].split()
    for host in command[command.index("-hosts") + 1].split(","):
        assert "data:/data" in services[host]["volumes"] and "shm_size" in services[host]
    assert parser.parse(command[command.index("dosna-like") + 1 :]).command == "demo"
