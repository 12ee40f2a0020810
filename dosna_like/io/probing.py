"""Trying a file system from every rank, since neither its name nor its options say what works."""

import contextlib
import os
import uuid
from collections.abc import Iterator

from dosna_like.io import coherence, locks, sidecar
from dosna_like.io.blobs import FolderBlobs
from dosna_like.io.workspace import Workspace
from dosna_like.storage import Ranks

LOCK_REMEDY = "mount it with locks between hosts (on Lustre 'flock'; on NFS no 'nolock' or 'local_lock')"
NAME_REMEDY = "mount it so that it caches no names (on NFS 'lookupcache=none')"
_ROUNDS = 5


def _write(path: str, content: bytes, flags: int = 0) -> None:
    with coherence.open_current(path, os.O_RDWR | flags, through=True) as file:
        file.write(0, content)


@contextlib.contextmanager
def _trial_file(folder: str, group: Ranks) -> Iterator[str]:
    """Collective. The path of a new file that holds eight zeros, and is removed afterwards."""
    space = Workspace.shared(group, lambda: Workspace.create(folder))
    assert space
    try:
        with group.together():
            group.first(lambda: _write(space.file("trial"), bytes(8), os.O_CREAT))
            yield space.file("trial")
    finally:
        space.leave()


def locks_exclude(folder: str, group: Ranks) -> bool:
    """Collective. Rank 0 takes a lock, and every rank must then fail to take it again."""
    with _trial_file(folder, group) as path:
        first, second = (coherence.open_current(path, os.O_RDWR) for _ in range(2))
        with first, second:
            held = excluded = False
            with contextlib.suppress(locks.NoLocksError):
                held = group.rank > 0 or locks.acquire(first, 0, wait=False)
            group.share(None)
            with contextlib.suppress(locks.NoLocksError):
                excluded = not locks.acquire(second, 0, wait=False) and held
            return all(group.share(excluded))


def lost_counts(folder: str, group: Ranks) -> tuple[int, int]:
    """Collective. Each rank adds to one number under a lock. Returns how many were lost, and of how many."""
    with _trial_file(folder, group) as path:
        for _ in range(_ROUNDS):
            lock = coherence.open_current(f"{path}.lock", os.O_RDWR | os.O_CREAT)
            with lock, locks.locked(lock, 0):
                lock.renew()
                with coherence.open_current(path, os.O_RDWR, through=True) as file:
                    file.write(0, (int.from_bytes(file.read(0, 8)) + 1).to_bytes(8))
            group.share(None)  # So that the ranks take turns.
        with coherence.open_current(path) as file:
            file.renew()
            total = _ROUNDS * group.size
            return total - min(group.share(int.from_bytes(file.read(0, 8)))), total


def stale_reads(folder: str, group: Ranks) -> tuple[int, int]:
    """Collective. Ranks fill one file together, and then some change it in turn, while all read it back.

    Returns how many of those reads were wrong, and of how many.
    """
    mark = group.first(lambda: uuid.uuid4().bytes)
    parts = [mark + rank.to_bytes(4) for rank in range(group.size)]
    with _trial_file(folder, group) as path:
        group.first(lambda: sidecar.create(path).close())
        with contextlib.closing(coherence.JointFile(path, group)) as joint:
            joint.write(group.rank * len(parts[0]), parts[group.rank])
            joint.settle()
        expected, right = b"".join(parts), []
        with coherence.open_watched(path, os.path.realpath(path), eager=True) as reader:
            right.append(reader.read(0, len(expected)) == expected)
            for writer in sorted({0, group.size // 2, group.size - 1}):
                expected = expected[::-1] + bytes([writer % 256])
                group.share(None)
                if group.rank == writer:
                    _write(path, expected)
                    with coherence.open_current(coherence.sidecar_path(path), os.O_RDWR) as counter:
                        coherence.count_change(counter)
                group.share(None)
                coherence.new_read()
                right.append(reader.read(0, len(expected)) == expected)
        return sum(group.share(right.count(False))), len(right) * group.size


def stale_names(folder: str, group: Ranks) -> tuple[int, int]:
    """Collective. Some ranks in turn make a file, replace it and remove it, while all look for it.

    Returns how many of those looks were wrong, and of how many.
    """
    right = []
    with _trial_file(folder, group) as path:
        blobs = FolderBlobs(os.path.dirname(path), eager=True)
        right.append(blobs.get("name") is None)
        for writer in sorted({0, group.size - 1}):
            for content in (b"made", b"replaced", None):
                group.share(None)
                if group.rank == writer:
                    blobs.replace("name", content, False) if content else os.unlink(f"{blobs.url}/name")
                group.share(None)
                coherence.new_read()
                found, listed = blobs.get("name"), coherence.exists(f"{blobs.url}/name")
                right.append((found and found.data) == content and listed == bool(content))
        return sum(group.share(right.count(False))), len(right) * group.size
