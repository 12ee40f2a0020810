"""The commands, their options and their help."""

import argparse
import functools
import re
import sys
from argparse import BooleanOptionalAction
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from dosna_like import __version__
from dosna_like._comm import launch
from dosna_like._graph.halo import BOUNDARIES
from dosna_like.io.blobs import refuse_keys
from dosna_like.storage import LEVELS

_SOURCE = "FILE, FILE::KEY, a quoted glob or an s3:// URL of Zarr; a store's dataset is store/pool/name.h5"
_ENDINGS = ".h5, .nxs, .nc, .npy, .tif, .ome.tif, .mrc, .zarr or .ome.zarr"


class _Parser(argparse.ArgumentParser):
    """Speaks from rank 0 only, and reports a mistake in one line."""

    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # So that -1,64,64 is a value, not an option.

    def _print_message(self, message: str, file: Any = None) -> None:
        if launch.declared_rank() == 0:
            super()._print_message(message, file)

    def add_shared(self, *names: str) -> None:
        for name in names:
            self.add_argument(name, **_SHARED[name])

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def _expecting(what: str, convert: Callable[[str], Any]) -> Callable[[str], Any]:
    """The type of an argument, which says what it expects of text that it cannot convert."""

    def checked(text: str) -> Any:
        try:
            return convert(text)
        except (TypeError, ValueError, SyntaxError):
            raise argparse.ArgumentTypeError(f"{text!r} is not {what}") from None

    return checked


def _one_or_each(kind: Callable[[str], Any], text: str) -> Any:
    parts = re.split("[,xX\N{MULTIPLICATION SIGN}]", text.strip("()[] ").removesuffix(","))
    return kind(parts[0]) if len(parts) == 1 else tuple(map(kind, parts))


def _entries(text: str) -> tuple[Any, ...]:
    def entry(part: str) -> Any:
        if ":" not in part:
            return ... if part.strip() == "..." else int(part)
        found = slice(*(int(end) if end.strip() else None for end in part.split(":")))
        found.indices(0)  # It refuses a step of 0.
        return found

    return tuple(map(entry, text.strip().strip("[]").removesuffix(",").split(",")))


_lengths = _expecting("like 64, 64,64,64 or 64x64x64", functools.partial(_one_or_each, int))
_numbers = _expecting("like 1.5 or 0,1.5,1.5", functools.partial(_one_or_each, float))
_index = _expecting("an index like 10:200,...,::2", _entries)
_dtype = _expecting("a NumPy type, such as float32 or uint16", np.dtype)

_SHARED: dict[str, dict[str, Any]] = {
    "source": {"help": _SOURCE},
    "target": {"help": f"ends in {_ENDINGS}; FILE::KEY names the dataset in it"},
    "--json": {"action": "store_true", "help": "print JSON"},
    "--threads": {"type": int, "metavar": "N", "help": "per rank (default: a share of the cores)"},
    "--progress": {"action": BooleanOptionalAction, "help": "show it (default: for long work)"},
    "--mode": {"choices": BOUNDARIES[:-1], "default": "reflect", "help": "beyond the edges"},
    "--cval": {"type": float, "default": 0.0, "help": "the value for --mode constant"},
    "--sigma": {"type": _numbers, "required": True, "help": "in cells: one value, or one per axis"},
    "--size": {"type": _lengths, "default": 3, "help": "of the box (default: 3)"},
    "--axis": {"type": int, "default": -1, "help": "(default: the last)"},
    "--rank": {"type": int, "required": True, "help": "0 is the smallest value, and -1 the largest"},
    "--percentile": {"type": float, "required": True, "help": "from 0 to 100"},
    "--iterations": {"type": int, "default": 1, "help": "(default: 1)"},
    "--sampling": {"type": _numbers, "help": "the spacing of the cells (default: 1)"},
}
"""The arguments that several commands, or several kinds of filter, have."""
_WORK = "--threads", "--progress"
_EXAMPLES = {"sigma": "0,1.5,1.5", "size": "1x5x5", "axis": "0", "rank": "1", "percentile": "20"}
_EDGES = "mode", "cval"
_SIGMA, _BOX, _STEPS = (*_EDGES, "sigma"), (*_EDGES, "size"), ("iterations",)

_KINDS = {
    "gaussian": ("gaussian_filter", "smooth with a Gaussian", _SIGMA),
    "uniform": ("uniform_filter", "take the mean over a box", _BOX),
    "median": ("median_filter", "take the median over a box", _BOX),
    "sobel": ("sobel", "take the Sobel derivative along an axis", (*_EDGES, "axis")),
    "minimum": ("minimum_filter", "take the minimum over a box", _BOX),
    "maximum": ("maximum_filter", "take the maximum over a box", _BOX),
    "rank": ("rank_filter", "take the value of some rank in a box", (*_BOX, "rank")),
    "percentile": ("percentile_filter", "take a percentile over a box", (*_BOX, "percentile")),
    "laplace": ("laplace", "add up the second differences", _EDGES),
    "gaussian-laplace": ("gaussian_laplace", "take the Laplacian of a Gaussian", _SIGMA),
    "gradient": ("gaussian_gradient_magnitude", "take the size of a Gaussian's gradient", _SIGMA),
    "grey-erosion": ("grey_erosion", "shrink what is bright", _BOX),
    "grey-dilation": ("grey_dilation", "widen what is bright", _BOX),
    "grey-opening": ("grey_opening", "remove bright details", _BOX),
    "grey-closing": ("grey_closing", "remove dark details", _BOX),
    "white-tophat": ("white_tophat", "keep only bright details", _BOX),
    "black-tophat": ("black_tophat", "keep only dark details", _BOX),
    "binary-erosion": ("binary_erosion", "shrink a mask", _STEPS),
    "binary-dilation": ("binary_dilation", "widen a mask", _STEPS),
    "binary-opening": ("binary_opening", "remove the thin parts of a mask", _STEPS),
    "binary-closing": ("binary_closing", "close the narrow gaps of a mask", _STEPS),
    "fill-holes": ("binary_fill_holes", "fill the holes of a mask", ()),
    "distance": ("distance_transform_edt", "find the distance to the nearest zero", ("sampling",)),
}
"""For each kind of filter: its function, its summary and its options."""

_DETAILS = {
    "info": """Control characters in names, attributes and units are shown escaped. In the JSON of
any command, NaN and infinity are null.""",
    "show": """The picture has true proportions and units. The outer half percent of values is
clipped, and NaN is red. RGB is drawn in colour, and so are wide integers that
look like labels. --index fixes the first axes, or those that have a number.""",
    "copy": """A target is always a whole file: nothing is added to an existing one. One factor
for --bin leaves the axes t, c and s alone. Binning and clipping keep the
geometry, but not the attributes.

--explain reads only the source's metadata, creates nothing, and counts on the
threads of a rank here unless you pass --threads. For a target that is a dataset,
it gives the plan that would run. Any other target gets the plan for a dataset of
the same chunks, without an export's longer blocks or a pyramid's further levels.
With --chunks, --dtype, --compression, --level or --resume, that dataset is first
stored in a hidden folder, so the export reads and writes the result once more.

A command with --resume that has finished leaves a hidden receipt beside its
target. For a .zarr on S3, that and unfinished work lie in DOSNA_LIKE_SCRATCH, or
else in the current folder.""",
    "filter": """Targets, --resume and --explain are as for copy, but the result is always stored in
a hidden folder before it is exported. The kinds distance and fill-holes refuse
--explain, since they plan each of their passes as they come to it.""",
    "label": """Cells connect by their faces. The table has the source as its intensity, under
the group "table". Each level of an .ome.zarr target takes the commonest label.""",
    "verify": """It also finds a compressed chunk that lies in another's place, and counts the
chunks that have no checksum. Other files in a folder are named, and not read.""",
    "cleanup": "It also removes the receipts of finished commands with --resume.",
    "doctor": """On a network file system, run it on at least two hosts. From one host it cannot
see what works between them, so it gives a note in place of "ok".""",
    "demo": "It smooths as one filter and as a pass for each axis, and checks both.",
}
"""What a command's help says after its summary."""


def _command(commands: Any, name: str, run: str | None, summary: str, *examples: str) -> _Parser:
    """`run` names a function of this package, whose module is loaded only if the command is given."""
    description, epilog = f"{summary[0].upper()}{summary[1:]}.", "\n  ".join(["examples:", *examples])
    if name in _DETAILS:
        description += f"\n\n{_DETAILS[name]}"
    parser: _Parser = commands.add_parser(name, help=summary, description=description, epilog=epilog)
    if run:
        parser.set_defaults(run=run)
        parser.add_argument("--traceback", action="store_true", help="show where an error arose")
    if run and name != "doctor":
        parser.add_argument("--endpoint-url", metavar="URL", help="the server for s3:// (default: as in AWS)")
        parser.add_argument("--anonymous", action="store_true", help="use no keys for s3://")
    return parser


def _add_output(parser: _Parser, explains: bool = True) -> None:
    parser.add_shared("source", "target", *_WORK)
    group = parser.add_argument_group("output (what is left out takes after the source)")
    group.add_argument("--chunks", type=_lengths, metavar="SHAPE", help="64x64x64 or 64; -1 is a whole axis")
    group.add_argument("--dtype", type=_dtype, metavar="TYPE", help="such as float32")
    group.add_argument("--compression", choices=[*LEVELS, "none"])
    group.add_argument("--level", type=int, metavar="N", help="of the compression")
    group.add_argument("--levels", type=int, metavar="N", help="of an .ome.zarr pyramid")
    group.add_argument("--overwrite", action="store_true", help="replace the target if it exists")
    group.add_argument("--resume", action="store_true", help="keep finished blocks, and use any kept before")
    if explains:
        group = parser.add_argument_group("planning")
        group.add_argument("--explain", action="store_true", help="print the plan, and write nothing")
        group.add_argument("--ranks", type=int, metavar="N", help="to plan for (default: this job's)")
        group.add_argument("--memory", metavar="SIZE", help="of a rank to plan for, such as 4GiB")


def _add_inspecting(commands: Any) -> None:
    summary = "show a store, a pool, an HDF5 file or a Zarr group as a tree"
    examples = "dosna-like ls store", "dosna-like ls a.nxs::entry"
    parser = _command(commands, "ls", "inspecting.ls", summary, *examples)
    parser.add_argument("path", nargs="?", default=".", help="a folder, FILE or FILE::GROUP (default: .)")
    parser.add_argument("--depth", type=int, metavar="N", help="show only so many levels")
    parser.add_shared("--json")

    summary = "describe one dataset, with its axes and attributes"
    parser = _command(commands, "info", "inspecting.info", summary, "dosna-like info 'frames/*.tif'")
    parser.add_shared("source", "--json")

    summary = "compute the minimum, maximum, mean and standard deviation"
    example = "dosna-like stats store/scan/raw.h5 --percentiles 1,50,99"
    parser = _command(commands, "stats", "inspecting.stats", summary, example)
    parser.add_argument("--percentiles", type=_numbers, default=(), metavar="Q,...", help="exact ones to add")
    parser.add_argument("--skipna", action="store_true", help="ignore NaN")
    parser.add_shared("source", *_WORK, "--json")

    summary = "save a picture of a slice, or of three orthogonal ones"
    examples = "dosna-like show map.mrc map.png", "dosna-like show raw.h5 sino.png --axis 1 --index 200"
    parser = _command(commands, "show", "pictures.show", summary, *examples)
    parser.add_shared("source")
    parser.add_argument("picture", nargs="?", help="a .png file (default: named after the source, here)")
    parser.add_argument("--axis", type=int, help="show one slice, across this axis")
    parser.add_argument("--index", type=_index, help="of that slice (default: the middle), or as 2,0,:,40,:")
    parser.add_argument("--labels", action=BooleanOptionalAction, help="colour each value (default: guess)")
    parser.add_argument("--range", type=_numbers, metavar="LOW,HIGH", help="the values for black and white")
    parser.add_argument("--overwrite", action="store_true", help="replace the picture if it exists")


def _add_transforming(commands: Any) -> None:
    examples = (
        "dosna-like copy 'frames/*.tif' store/scan/raw.h5 --chunks 64 --compression zstd",
        "mpiexec -n 8 dosna-like copy raw.h5 sinograms.h5 --chunks -1,1,-1 --resume",
        "dosna-like copy raw.h5 sinograms.h5 --chunks -1,1,-1 --explain --ranks 64 --memory 4GiB",
        "dosna-like copy store/scan/smooth.h5 smooth.mrc",
    )
    summary = "import, export, rechunk or recompress, by extension"
    _add_output(parser := _command(commands, "copy", "transforming.copy", summary, *examples))
    group = parser.add_argument_group("changes, in this order")
    group.add_argument("--index", type=_index, help="a crop as in NumPy, such as 10:200,...,::2")
    text = "take means; one factor is for the axes of space"
    group.add_argument("--bin", type=_lengths, metavar="FACTORS", help=text)
    text = "limit the values (default: to --dtype)"
    group.add_argument("--clip", type=_numbers, nargs="?", const=(), metavar="LOW,HIGH", help=text)

    example = "mpiexec -n 4 dosna-like filter gaussian scan.nxs::entry/data/data smooth.h5 --sigma 1.5"
    summary = "filter a dataset, with the result of scipy.ndimage"
    kinds = _command(commands, "filter", None, summary, example).add_subparsers(dest="kind", required=True)
    for kind, (function, summary, settings) in _KINDS.items():
        shown = (f"--{name} {_EXAMPLES[name]}" for name in settings if name in _EXAMPLES)
        example = " ".join([f"dosna-like filter {kind} raw.h5 out.h5", *shown])
        _add_output(parser := _command(kinds, kind, "transforming.filtered", summary, example))
        parser.add_shared(*(f"--{name}" for name in settings))
        parser.set_defaults(function=function, settings=settings)

    example = "mpiexec -n 4 dosna-like label smooth.h5 labels.h5 --threshold 0.5 --table objects.h5"
    summary = "number the objects above a threshold"
    _add_output(parser := _command(commands, "label", "transforming.label", summary, example), explains=False)
    parser.add_argument("--threshold", type=float, required=True, metavar="T", help="objects lie above it")
    parser.add_argument("--table", metavar="FILE", help="an HDF5 file for their sizes, places and values")


def _add_upkeep(commands: Any) -> None:
    summary = "read every chunk, and report those that are damaged"
    parser = _command(commands, "verify", "inspecting.verify", summary, "dosna-like verify store")
    parser.add_argument("path", help="a store, a pool or one dataset")
    parser.add_shared(*_WORK, "--json")

    summary = "remove what ended jobs left behind, resumable work included"
    parser = _command(commands, "cleanup", "transforming.cleanup", summary, "dosna-like cleanup store")
    parser.add_argument("path", help="a store, a pool, or a folder that was written to")
    parser.add_shared("--json")

    summary = "check MPI, its launcher, threads, shared memory and file locks"
    parser = _command(commands, "doctor", "doctor.run", summary, "mpiexec -n 4 dosna-like doctor /scratch")
    parser.add_argument("folder", nargs="?", default=".", help="where stores will be kept (default: .)")
    parser.add_shared("--json")

    summary = "smooth a volume, check it against SciPy, and save a picture"
    parser = _command(commands, "demo", "demo.run", summary, "mpiexec -n 2 dosna-like demo --size 384")
    parser.add_argument("source", nargs="?", help="FILE[::KEY] (default: a generated, noisy phantom)")
    parser.add_argument("--size", type=_lengths, metavar="SHAPE", help="of the phantom (default: 256)")
    parser.add_argument("--chunks", type=_lengths, default=64, metavar="SHAPE", help="(default: 64)")
    parser.add_argument("--sigma", type=float, default=1.5, help="(default: 1.5)")
    parser.add_argument("--backend", default="hdf5", help="hdf5 (the default), zarr, memory or another")
    text = "or an s3:// URL (default: demo-output)"
    parser.add_argument("--output", default="demo-output", metavar="FOLDER", help=text)
    parser.add_shared(*_WORK)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="dosna-like",
        description="Inspect, convert and filter arrays that outgrow memory, alone or under mpiexec.",
        epilog="examples:\n  dosna-like demo\n  dosna-like ls scan.nxs\n"
        "  mpiexec -n 4 dosna-like filter gaussian scan.nxs::entry/data/data smooth.h5 --sigma 1.5",
    )
    parser.add_argument("--version", action="version", version=f"dosna-like {__version__}")
    parser.set_defaults(threads=None, progress=None, ranks=None, memory=None)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_inspecting(commands)
    _add_transforming(commands)
    _add_upkeep(commands)
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        refuse_keys(*(word.removeprefix("--endpoint-url=") for word in words))
    except ValueError as error:
        parser.error(str(error))
    given = parser.parse_args(words or ["--help"])
    if (given.ranks, given.memory) != (None, None) and not given.explain:
        parser.error("--ranks and --memory go with --explain; a run takes mpiexec -n and DOSNA_LIKE_MEMORY")
    return given
