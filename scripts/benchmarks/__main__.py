"""Runs the jobs, and prints times, ratios and memory."""

import argparse
import contextlib
import itertools
import os
import statistics
import tempfile

from benchmarks import (
    appending,
    computing,
    expressions,
    loading,
    overheads,
    resampling,
    segmenting,
    storing,
    viewing,
    windows,
    zarr_stores,
)
from benchmarks.harness import OURS, Job, compete, cores, measure

GROUPS = (
    computing,
    expressions,
    windows,
    segmenting,
    resampling,
    viewing,
    storing,
    appending,
    zarr_stores,
    loading,
)
JOBS = {job.name: job for group in GROUPS for job in group.JOBS}
REPORTS = {"start-up": overheads.start_up, "counts": overheads.counts}


def run(job: Job, rounds: int) -> float | None:
    """Returns the fastest peer's time over ours, if the job has peers."""
    print(f"{job.name}: {job.work}", flush=True)
    results = [{name: measure(job, name) for name in job.contenders} for _ in range(rounds)]
    times = {name: statistics.median(each[name].seconds for each in results) for name in job.contenders}
    for name, seconds in times.items():
        label = name if job.contenders[name].peer or name == OURS else f"({name})"
        heap, written = max(each[name].heap for each in results), results[0][name].written
        size = f"{written / 2**20:8.1f} MiB written" if written else ""
        print(
            f"  {label:30}{seconds:8.3f} s {seconds / times[OURS]:6.2f}x {heap / 2**20:6.0f} MiB heap{size}"
        )
    peers = [name for name, each in job.contenders.items() if each.peer and name != OURS]
    if not peers:
        return None
    fastest = min(peers, key=times.get)
    ratio, ratios = times[fastest] / times[OURS], [r[fastest].seconds / r[OURS].seconds for r in results]
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if rounds > 1 else ""
    verdict = "at or above" if ratio >= job.least else "SHORT of"
    print(f"  ratio {ratio:.2f}{spread}, {verdict} the target of {job.least:.3g}")
    return ratio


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
        xscale="log", xlim=(0.4, 1.6 * max(ratios.values())), xlabel="the fastest peer's time over ours"
    )
    ticks = [tick for tick in (0.5, 1, 2, 5, 10, 20, 50) if tick < frame.get_xlim()[1]]
    frame.set_xticks(ticks, map(str, ticks))
    frame.set_ylim(len(ratios) - 0.4, -0.6)
    frame.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"by default all: {', '.join(JOBS | REPORTS)}")
    parser.add_argument(
        "--folder", help="where the data goes; all jobs need 11 GiB (default: the temporary folder)"
    )
    parser.add_argument("--chart", type=os.path.abspath, metavar="FILE.png", help="draw the ratios")
    parser.add_argument("--rounds", type=int, default=1, help="let the contenders take turns; show medians")
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if unknown := set(given.jobs) - {*JOBS, *REPORTS}:
        parser.error(f"there is no job {unknown.pop()!r}; see --help")
    if given.contender:
        compete(JOBS[given.jobs[0]], given.contender)
        return
    if cores() > 2:  # The peers' ranks and threads are set for two cores.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    print(f"On {cores()} cores; best of three after a warm-up. Entries in parentheses are not peers.\n")
    names, ratios = given.jobs or [*JOBS, *REPORTS], {}
    for prepare, group in itertools.groupby(names, lambda name: JOBS[name].prepare if name in JOBS else dict):
        with tempfile.TemporaryDirectory(dir=given.folder) as folder, contextlib.chdir(folder):
            prepare()
            for name in group:
                if ratio := run(JOBS[name], given.rounds) if name in JOBS else REPORTS[name]():
                    ratios[name] = ratio
                print(flush=True)
    if given.chart and ratios:
        chart(ratios, given.chart)


main()
