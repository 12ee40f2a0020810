"""`doctor`: what a job would find here, checked by trying it."""

import os
import shutil
import socket
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, NamedTuple

from dosna_like import __version__
from dosna_like._cli import report
from dosna_like._errors import CollectiveError, listing
from dosna_like._grid import MIB, size_text
from dosna_like._ranks import ALONE, Group, group_of, launch
from dosna_like._system import host, locks
from dosna_like._system.files import Descriptor, file_system
from dosna_like._system.workspace import Workspace


class Finding(NamedTuple):
    check: str
    status: str
    """One of "ok", "note" and "problem"."""
    detail: str


def run(given: Namespace) -> int:
    findings = [Finding("version", "ok", f"dosna_like {__version__} on Python {sys.version.split()[0]}")]
    try:
        mpi, group = launch.load_mpi(), group_of()
        findings += [Finding("MPI library", "ok", launch.library_name(mpi)), _launcher(mpi)]
    except CollectiveError as error:
        group = ALONE
        findings.append(
            Finding("MPI library", "problem" if launch.declared_size() > 1 else "note", str(error))
        )
    with group.collective("dosna-like doctor"):
        findings += [*_hosts(group), _locks(group, given.folder)]
    if group.rank == 0 and launch.declared_rank() == 0:
        print(report.json_text([f._asdict() for f in findings]) if given.json else report.columns(findings))
    return 1 if any(finding.status == "problem" for finding in findings) else 0


def _launcher(mpi: Any) -> Finding:
    if mpi.COMM_WORLD.size > 1:
        return Finding("launcher", "ok", f"it matches the library, which sees {mpi.COMM_WORLD.size} ranks")
    path = shutil.which("mpiexec")
    if path is None:
        own = shutil.which("mpiexec", path=os.path.dirname(sys.executable))
        return Finding("launcher", "note", "no mpiexec is on the PATH" + (f"; use {own}" if own else ""))
    try:
        version = subprocess.run([path, "--version"], capture_output=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError) as error:
        return Finding("launcher", "note", f"{path} does not give its version: {error}")
    if (b"Open MPI" in version or b"OpenRTE" in version) != ("Open MPI" in launch.library_name(mpi)):
        return Finding("launcher", "problem", f"{path} belongs to another MPI library. {launch.REMEDY}")
    return Finding("launcher", "ok", f"{path} is of the library's family; run doctor under it to be sure")


def _hosts(group: Group) -> Iterator[Finding]:
    shared = shutil.disk_usage(host.SHARED_FOLDER).free
    names, threads, rooms = zip(
        *group.share((socket.gethostname(), host.default_threads(), shared)), strict=True
    )
    hosts = list(dict.fromkeys(names))
    yield Finding("hosts", "ok", f"{len(hosts)} ({listing(hosts, 6)}); ranks: {group.size}")
    counts = " to ".join(map(str, sorted({min(threads), max(threads)})))
    yield Finding("threads", "ok", f"{counts} per rank, with {size_text(host.rank_memory())} of memory each")
    room = f"{size_text(min(rooms))} free in {host.SHARED_FOLDER}"
    if min(rooms) < 256 * MIB:
        yield Finding("shared memory", "note", f"{room}, too little for the memory backend to hold much")
    else:
        yield Finding("shared memory", "ok", room)


def _locks(group: Group, folder: str) -> Finding:
    """Rank 0 takes a lock, and every rank must then fail to take it again."""
    place = f"{os.path.abspath(folder)} ({file_system(os.path.realpath(folder))})"
    space = None
    try:
        with group.together():
            space = None if group.rank else Workspace.create(folder)
            path = group.share(space and space.file("probe"))[0] or ""
            with Descriptor(path, os.O_RDWR | os.O_CREAT) as first, Descriptor(path, os.O_RDWR) as second:
                group.first(lambda: locks.acquire(first, 0))
                leaks = any(group.share(locks.acquire(second, 0, wait=False)))
    except OSError as error:
        return Finding("file locks", "problem", f"cannot write and lock from every rank in {place}: {error}")
    finally:
        if space:
            space.remove()
    if leaks:
        return Finding(
            "file locks", "problem", f"they do not exclude other ranks in {place}; do not write there"
        )
    return Finding("file locks", "ok", f"they work in {place}")
