"""Runs the jobs, and prints times, ratios and memory."""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    appending,
    computing,
    expressions,
    large_limits,
    large_volumes,
    loading,
    many_ranks,
    overheads,
    querying,
    resampling,
    scaling,
    segmenting,
    shared_files,
    small_memory,
    storing,
    viewing,
    whole_axes,
    windows,
    zarr_stores,
)
from benchmarks.harness import OURS, Job, compete, cores, measure

GROUPS = (
    computing,
    expressions,
    whole_axes,
    windows,
    segmenting,
    resampling,
    viewing,
    storing,
    appending,
    zarr_stores,
    loading,
    querying,
    shared_files,
)
LARGE = {job.name: job for job in large_volumes.JOBS}
JOBS = LARGE | {job.name: job for group in GROUPS for job in group.JOBS}
REPORTS = {"scaling": scaling.ten_times, "start-up": overheads.start_up, "counts": overheads.counts}
REPORTS |= {
    "many-ranks": many_ranks.traffic,
    "rank-0": many_ranks.balance,
    "large-limits": large_limits.in_memory,
}


def run(job: Job, rounds: int) -> dict:
    """Prints the job's results, and returns its row of the table."""
    print(f"{job.name}: {job.work}", flush=True)
    peers = [name for name, each in job.contenders.items() if each.peer and name != OURS]
    results = {name: [measure(job, name)] for name in job.contenders}
    best = min((results[name][0].seconds for name in peers), default=0)
    close = [name for name in peers if results[name][0].seconds < 2 * best]
    for name in [OURS, *close] * (rounds - 1):
        results[name].append(measure(job, name))
    times = {name: statistics.median(each.seconds for each in found) for name, found in results.items()}
    for name, seconds in times.items():
        label = name if job.contenders[name].peer or name == OURS else f"({name})"
        heap, written = max(each.heap for each in results[name]), results[name][0].written
        size = f"{written / 2**20:8.1f} MiB written" if written else ""
        print(
            f"  {label:30}{seconds:8.3f} s {seconds / times[OURS]:6.2f}x {heap / 2**20:6.0f} MiB heap{size}"
        )
    row = {"name": job.name, "seconds": times[OURS], "heap": max(each.heap for each in results[OURS])}
    if not peers:
        return row
    fastest = min(close, key=times.get)
    ratio = times[fastest] / times[OURS]
    ratios = [peer.seconds / own.seconds for peer, own in zip(results[fastest], results[OURS], strict=True)]
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if rounds > 1 else ""
    verdict = "at or above" if ratio >= job.least else "SHORT of"
    print(f"  ratio {ratio:.2f}{spread}, {verdict} the target of {job.least:.3g}")
    return row | {"ratio": ratio, "peer": fastest}


def run_on_gluster(names: list[str], rounds: int) -> list[dict]:
    with tempfile.NamedTemporaryFile("r") as rows:
        options = ["--rounds", str(rounds), "--rows", rows.name]
        subprocess.run(
            ["on-shared-fs", "0", sys.executable, "-m", "benchmarks", *names, *options], check=True
        )
        return json.load(rows)


def table(rows: list[dict]) -> str:
    lines = [["Job", "Work", "Ours (s)", "Fastest peer", "Ratio (target)"], ["---"] * 5]
    for row in rows:
        job, against = JOBS[row["name"]], ["", ""]
        if "ratio" in row:
            missed = ", missed" * (round(row["ratio"], 2) < job.least)
            against = [row["peer"], f"**{row['ratio']:.2f}** ({job.least:.3g}{missed})"]
        lines.append([job.name, job.work, f"{row['seconds']:.3g}", *against])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(ratios: dict[str, float], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7.5, 1 + 0.26 * len(ratios)), layout="constrained")
    frame = figure.subplots()
    bars = frame.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color="#2a6f97")
    frame.bar_label(
        bars, [f"{ratio:.3g}" if ratio < 1 else f"{ratio:.1f}" for ratio in ratios.values()], padding=3
    )
    frame.axvline(1, color="black", linewidth=0.8)
    frame.set(
        xscale="log",
        xlim=(min(0.4, 0.6 * min(ratios.values())), 1.6 * max(ratios.values())),
        xlabel="the fastest peer's time over ours",
    )
    ticks = [
        tick for tick in (0.2, 0.5, 1, 2, 5, 10, 20, 50) if frame.get_xlim()[0] < tick < frame.get_xlim()[1]
    ]
    frame.set_xticks(ticks, map(str, ticks))
    frame.set_ylim(len(ratios) - 0.4, -0.6)
    frame.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument(
        "jobs",
        nargs="*",
        metavar="JOB",
        help=f"by default all: {', '.join(JOBS | REPORTS)}; `large` stands for all that begin so",
    )
    parser.add_argument(
        "--folder", help="where the data goes; all jobs need 24 GiB (default: the temporary folder)"
    )
    parser.add_argument("--chart", type=os.path.abspath, metavar="FILE.png", help="draw the ratios")
    parser.add_argument(
        "--rounds", type=int, default=1, help="take turns with the fastest peers; show medians"
    )
    parser.add_argument("--rows", type=os.path.abspath, metavar="FILE.json", help="save the table's figures")
    parser.add_argument(
        "--patience",
        type=float,
        default=300,
        help="the seconds that a peer gets for a large job; 0 runs none",
    )
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    given = parser.parse_args()
    given.jobs = [name for each in given.jobs for name in (LARGE if each == "large" else [each])]
    if unknown := set(given.jobs) - {*JOBS, *REPORTS}:
        parser.error(f"there is no job {unknown.pop()!r}; see --help")
    if given.contender:
        (small_memory.compete if given.jobs[0] in LARGE else compete)(JOBS[given.jobs[0]], given.contender)
        return
    if cores() > 2:  # The peers' ranks and threads are set for two cores.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    print(f"On {cores()} cores; best of three after a warm-up. Entries in parentheses are not peers.\n")
    names, rows, shared = given.jobs or [*JOBS, *REPORTS], [], os.environ.get("SHARED")
    away = [name for name in names if getattr(JOBS.get(name), "on_gluster", False) and not shared]
    large_rows = []
    here = (name for name in names if name not in away)
    for prepare, group in itertools.groupby(here, lambda name: JOBS[name].prepare if name in JOBS else dict):
        with tempfile.TemporaryDirectory(dir=shared or given.folder) as folder, contextlib.chdir(folder):
            prepare()
            for name in group:
                if name in LARGE:
                    large_rows.append(small_memory.run(LARGE[name], given.rounds, given.patience))
                else:
                    rows += [run(JOBS[name], given.rounds)] if name in JOBS else REPORTS[name]() or []
                print(flush=True)
    rows += run_on_gluster(away, given.rounds) if away else []
    if given.rows:
        Path(given.rows).write_text(json.dumps(large_rows + rows))
    if large_rows:
        print(small_memory.table(large_rows), end="\n\n")
    if rows and not shared:
        print(table(rows))
    if given.chart:
        chart({row["name"]: row["ratio"] for row in rows if "ratio" in row}, given.chart)


main()
