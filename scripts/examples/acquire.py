"""One process appends frames as a detector would, while another follows it and reduces them.

python acquire.py [--frames N]
"""

import argparse
import multiprocessing
import time

import numpy as np

import dosna_like as dn

FRAME = 256, 256


def acquire(store, count):
    """A spot that drifts across the detector."""
    y, x = np.indices(FRAME)
    with dn.Cluster(store, comm="self") as cluster:
        frames = cluster["run"]["frames"]
        for number in range(count):
            spot = np.exp(-((x - 28 - 200 * number / count) ** 2 + (y - 128) ** 2) / 200)
            frames.append(np.random.default_rng(number).poisson(500 * spot))
            time.sleep(0.005)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--frames", type=int, default=200)
    parser.add_argument("--output", default="acquire-output")
    given = parser.parse_args()

    with dn.Cluster(given.output, comm="self") as cluster:
        pool = cluster.create_pool("run", exist_ok=True)
        frames = pool.create_dataset(
            "frames", (0, *FRAME), "u2", maxshape=(None, *FRAME), compression="lz4", overwrite=True
        )
        centres = pool.create_dataset("centres", 0, "f8", maxshape=(None,), overwrite=True)
        detector = multiprocessing.get_context("spawn").Process(
            target=acquire, args=(given.output, given.frames)
        )
        detector.start()
        for rows in frames.follow(timeout=30):
            profiles = frames[rows].sum(axis=1)
            centres.append(profiles @ np.arange(FRAME[1]) / profiles.sum(axis=1))
            if rows.stop == given.frames:
                break
        detector.join()
        print(f"in {len(centres)} frames, the spot went from x = {centres[0]:.0f} to {centres[-1]:.0f}")


if __name__ == "__main__":
    main()
