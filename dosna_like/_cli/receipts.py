"""What a finished `--resume` command leaves behind, so that submitting it again is no error."""

import contextlib
import hashlib
import os

from dosna_like._system import coherence, workspace


class Receipt:
    """It holds a digest of the job, and the state of the target. `cleanup` removes it as a leftover."""

    def __init__(self, target: str, job: str) -> None:
        self._target, self._job = target, job
        self._path = workspace.resume_path(f"{target}.done") + ".lock"

    def _content(self) -> bytes:
        is_zarr = os.path.isdir(self._target)
        with coherence.open_current(
            os.path.join(self._target, "zarr.json") if is_zarr else self._target
        ) as file:
            return hashlib.sha256(ascii((self._job, file.signature())).encode()).hexdigest().encode()

    def write(self) -> None:
        with coherence.open_current(self._path, os.O_WRONLY | os.O_CREAT, through=True) as file:
            file.write(0, self._content())

    def holds(self) -> bool:
        """Whether this very job made the target, and nothing has changed that since."""
        coherence.renew_names(os.path.dirname(self._target))
        with contextlib.suppress(OSError), coherence.open_current(self._path) as file:
            return file.read(0, 64) == self._content()
        return False
