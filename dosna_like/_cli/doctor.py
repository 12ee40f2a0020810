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
from dosna_like._comm import ALONE, Group, group_of, launch
from dosna_like.base import host
from dosna_like.base.errors import CollectiveError, listing
from dosna_like.base.grid import MIB, size_text
from dosna_like.io import coherence, probing


class Finding(NamedTuple):
    check: str
    status: str
    """One of "ok", "note" and "problem"."""
    detail: str


def run(given: Namespace) -> int:
    findings = [Finding("version", "ok", f"dosna_like {__version__} on Python {sys.version.split()[0]}")]
    group = ALONE
    try:
        group = group_of()
        if launch.expects_mpi() and launch.may_start_mpi():
            mpi = launch.load_mpi()
            findings += [Finding("MPI library", "ok", launch.library_name(mpi)), _launcher(mpi)]
        else:
            ranks = "torch's" if group.size > 1 else "this process alone"
            findings.append(Finding("MPI library", "note", f"it is not used: the ranks are {ranks}"))
    except CollectiveError as error:
        status = "problem" if launch.declared_size() > 1 else "note"
        findings.append(Finding("MPI library", status, str(error)))
    with group.collective("dosna-like doctor"):
        findings += [*_hosts(group), *_files(group, os.path.abspath(given.folder))]
    if group.rank == 0 and launch.declared_rank() == 0:
        print(*report.as_asked(given, [x._asdict() for x in findings], report.columns(findings)), sep="\n")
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
        return Finding("launcher", "problem", f"{path} belongs to another MPI library. {launch.remedy()}")
    return Finding("launcher", "ok", f"{path} is of the library's family; run doctor under it to be sure")


def _hosts(group: Group) -> Iterator[Finding]:
    own = socket.gethostname(), host.default_threads(), shutil.disk_usage(host.SHARED_FOLDER).free
    names, threads, rooms = zip(*group.share(own), strict=True)
    hosts = list(dict.fromkeys(names))
    yield Finding("hosts", "ok", f"{len(hosts)} ({listing(hosts, 6)}); ranks: {group.size}")
    counts = " to ".join(map(str, sorted({min(threads), max(threads)})))
    yield Finding("threads", "ok", f"{counts} per rank, with {size_text(host.rank_memory())} of memory each")
    room = f"{size_text(min(rooms))} free in {host.SHARED_FOLDER}"
    remark = ", too little for the memory backend to hold much" if min(rooms) < 256 * MIB else ""
    yield Finding("shared memory", "note" if remark else "ok", room + remark)


def _files(group: Group, folder: str) -> list[Finding]:
    """What is approved here has been seen to work, and only between the hosts of these ranks."""
    place = f"{folder} ({coherence.file_system(os.path.realpath(folder))})"
    try:
        with group.together():
            stale, reads = probing.stale_reads(folder, group)
            missed, looks = probing.stale_names(folder, group)
            local = any(group.share(coherence.keeps_locks_local(folder)))
            excluded = not local and probing.locks_exclude(folder, group)
            lost, counts = probing.lost_counts(folder, group) if excluded else (0, 0)
    except OSError as error:
        detail = f"cannot write and lock from every rank in {place}: {error}"
        return [Finding("file system", "problem", detail)]
    hosts = len(set(group.share(socket.gethostname())))
    untried = hosts == 1 and coherence.is_remote(folder)
    status = "note" if untried else "ok"
    scope = f"between {hosts} hosts" if hosts > 1 else "on one host"
    scope += "; to try it between hosts, run doctor on several" if untried else ""
    files = status, f"{reads} of {reads} reads in {place} gave what was written, {scope}"
    locking = status, f"{counts} of {counts} counts under a lock were kept, {scope}"
    if stale:
        files = "problem", f"{stale} of {reads} reads in {place} were wrong; do not write there"
    names = status, f"{looks} of {looks} looks for a name found what was there, {scope}"
    if missed:
        remedy = f"writes in place are refused; {probing.NAME_REMEDY}"
        names = "problem", f"{missed} of {looks} looks for a name in {place} were out of date, so {remedy}"
    if lost:
        locking = "problem", f"{lost} of {counts} counts under a lock were lost; do not write in place"
    elif not excluded:
        remedy = f"only collective writes are safe. To write in place, {probing.LOCK_REMEDY}"
        locking = "problem", f"they do not exclude other hosts in {place}, so {remedy}"
    return [Finding("file system", *files), Finding("file names", *names), Finding("file locks", *locking)]
