"""A loop as users write it, with no comm=. It stops after so many steps, and the next run continues."""

import itertools
import json
import sys
from pathlib import Path

import numpy as np

import dosna_like as dn

name, steps = sys.argv[1], int(sys.argv[2])
with dn.Cluster("store") as cluster:
    x = cluster.create_pool(name).create_dataset("x", data=np.arange(97), chunks=10)
    loader = dn.Loader(x, 32, shuffle=True)
    if Path("state.json").exists():
        loader.load_state_dict(json.loads(Path("state.json").read_text()))
    with dn.TableWriter(f"{name}.h5", overwrite=True) as writer:
        for batch in itertools.islice(loader, steps):
            writer.append({"x": batch["data"], "share": batch["data"] / 97})
    if dn.mpi_is_root():
        Path("state.json").write_text(json.dumps(loader.state_dict()))
    dn.pprint(dn.mpi_size(), x.mean(), rank=0)
