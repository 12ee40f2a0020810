"""What stands in for a lock on S3: an object that its job writes again and again, for as long as it lives."""

import contextlib
import itertools
import os
import threading
import time
import uuid

from dosna_like.io.blobs import Blob
from dosna_like.io.s3.objects import S3Blobs

LEASE = ".lease"


def _term() -> float:
    """The seconds of silence after which a job counts as dead."""
    return float(os.environ.get("DOSNA_LIKE_S3_LEASE", 30))


def is_alive(blobs: S3Blobs, key: str = LEASE, share: float = 1) -> bool:
    """Whether a job has been at work under this prefix within a share of the term.

    The server's times are in whole seconds.
    """
    found = blobs.get_with_age(key)
    return bool(found and found[0].data and found[1] <= share * _term())


class Lease:
    """This process's hold on a prefix."""

    def __init__(self, blobs: S3Blobs) -> None:
        self._blobs, self.owner = blobs, uuid.uuid4().hex
        self._beats, self._ended = itertools.count(), threading.Event()
        self._renewer = threading.Thread(target=self._keep, name="dosna_like-lease", daemon=True)

    @classmethod
    def take(cls, blobs: S3Blobs) -> "Lease | None":
        """None if a live job has it. That of a job which was just killed must first run out."""
        lease, first, age = cls(blobs), None, 0.0
        held: Blob | None = None  # Most prefixes are new, so it tries before it looks.
        while not (held and lease._is_ours(held.data)):  # The reply to its swap may have been lost.
            if held and held.data and age <= _term():
                if held != (first := first or held):
                    return None
                time.sleep(min(1, _term() / 6))
            elif blobs.swap(LEASE, held, lease._beat()):
                break
            held, age = blobs.get_with_age(LEASE) or (None, 0.0)
        lease._renewer.start()
        return lease

    def _beat(self) -> bytes:
        return f"{self.owner} {next(self._beats)}".encode()

    def _is_ours(self, data: bytes) -> bool:
        return data.startswith(self.owner.encode())

    def _renew(self, data: bytes) -> bool:
        while (held := self._blobs.get(LEASE)) and (self._is_ours(held.data) or held.data == data):
            if held.data == data or self._blobs.swap(LEASE, held, data):
                return True
        return False

    def _keep(self) -> None:
        while not self._ended.wait(_term() / 6):
            with contextlib.suppress(OSError):  # The job's own requests will say what is wrong.
                self._renew(self._beat())

    def check_held(self) -> None:
        if not self._renew(self._beat()):
            raise FileNotFoundError(
                f"another job has taken over or removed the unfinished work in {self._blobs.url}, "
                f"since this one was silent for {_term():g} seconds"
            )

    def stop(self) -> None:
        """Let it run out."""
        self._ended.set()
        self._renewer.join()

    def release(self) -> bool:
        """Show that nobody is at work under the prefix. False if another job has taken over."""
        self.stop()
        return self._renew(b"")
