"""What a finished `--resume` command leaves behind, so that submitting it again is no error."""

import contextlib
import hashlib
import os

from dosna_like.formats.zarr.users import open_zarr
from dosna_like.io import coherence, workspace
from dosna_like.io.blobs import Blobs
from dosna_like.io.s3.objects import S3Blobs


class Receipt:
    """It holds a digest of the job, and the state of the target. `cleanup` removes it as a leftover."""

    def __init__(self, target: Blobs, anchor: str, job: str) -> None:
        """It is kept beside the path `anchor`."""
        self._target, self._job = target, job
        self._path = workspace.resume_path(f"{anchor}.done") + ".lock"

    def _content(self) -> bytes:
        target = self._target
        if isinstance(target, S3Blobs):
            state: object = open_zarr(target, None).stamp()
        else:
            with coherence.open_current(
                f"{target.url}/zarr.json" if os.path.isdir(target.url) else target.url
            ) as file:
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
