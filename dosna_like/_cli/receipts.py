"""What a finished `--resume` command leaves behind, so that submitting it again is no error."""

import contextlib
import hashlib
import os
from argparse import Namespace

from dosna_like._cli.places import split_key
from dosna_like._comm.wire import describe
from dosna_like._dataset import Expression
from dosna_like._execute.identity import state_of
from dosna_like._graph.derived import operands, outline
from dosna_like.formats.zarr.nodes import open_zarr
from dosna_like.io import coherence, workspace
from dosna_like.io.blobs import Blobs
from dosna_like.io.s3.objects import S3Blobs

_INCIDENTAL = "source", "target", "overwrite", "threads", "progress", "traceback", "endpoint_url", "anonymous"
"""The arguments that may be written otherwise for the same job."""


class Receipt:
    """It holds a digest of the job, and the state of the target. `cleanup` removes it as a leftover."""

    def __init__(self, given: Namespace, source: Expression, target: Blobs, anchor: str) -> None:
        """Collective. It is kept beside the path `anchor`."""
        self._target, self._path = target, workspace.resume_path(f"{anchor}.done") + ".lock"
        options = {name: value for name, value in vars(given).items() if name not in _INCIDENTAL}
        with source._context.collective("--resume") as job:
            graph, key = source._slot.get(), split_key(given.target)[1]
            inputs = [state_of(job, each) for each in operands(graph)]
            self._job = describe((inputs, outline(graph), options, key))

    def _content(self) -> bytes:
        if isinstance(self._target, S3Blobs):
            state: object = open_zarr(self._target, None).stamp()
        else:
            path = self._target.url
            with coherence.open_current(f"{path}/zarr.json" if os.path.isdir(path) else path) as file:
                state = file.signature()
        return hashlib.sha256(ascii((self._job, state)).encode()).hexdigest().encode()

    def write(self) -> None:
        with coherence.open_current(self._path, os.O_WRONLY | os.O_CREAT, through=True) as file:
            file.write(0, self._content())

    def holds(self) -> bool:
        """Whether this very job made the target, and nothing has changed that since."""
        coherence.renew_names(os.path.dirname(self._path))
        with contextlib.suppress(OSError, KeyError), coherence.open_current(self._path) as file:
            return file.read(0, 64) == self._content()
        return False
