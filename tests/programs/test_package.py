"""What is installed, and what a process loads."""

import configparser
import shutil
from pathlib import Path

import yaml

from dosna_like._cli import parser
from tests.support import ROOT, finish, run, script, start

FILTERING = """
    from dosna_like import ndimage
    from dosna_like._kernels import compiling
    kernels, variant = set(), compiling._variant
    compiling._variant = lambda *given: kernels.add(variant(*given)) or variant(*given)
    pool = dn.Cluster("m", backend="memory").create_pool("p")
    smooth = ndimage.gaussian_filter(pool.create_dataset("x", (8, 64), fillvalue=2, chunks=4), "y", 1)
    assert np.allclose(smooth[:], 2)
    dn.pprint(sum(sum(kernel.stats.cache_hits.values()) for kernel in kernels), dn.__file__)
"""


def test_the_list_of_packages_is_complete():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    found = {
        ".".join(path.parent.relative_to(base).parts)
        for base in (ROOT, ROOT / "backends")
        for path in base.glob("dosna_like*/**/*.py")
    }
    assert set(setup["options"]["packages"].split()) == found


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
    blocked = tmp_path / "dosna_like/_kernels/__pycache__"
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
