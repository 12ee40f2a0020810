"""The only part of the core that talks to other ranks, through MPI or torch.distributed.

With `comm=None`, the ranks are those that DOSNA_LIKE_COMM names as `self`, `torch` or `mpi`. That holds for
the `dosna-like` command too. Without the variable, they depend on what started the process:

- Under `mpiexec` of MPICH (also with `-pmi-port`) or Open MPI, `srun`, or Cray's `aprun` or PALS, they are
  MPI's world. Cray's launchers are recognised by their variables, and have not been run.
- Under torchrun, also within `srun`, they are its workers. So it is under any launcher that sets RANK,
  WORLD_SIZE, MASTER_ADDR and MASTER_PORT.
- Under Lightning, or in a program that calls `init_process_group`, they are torch's default group once it
  exists, and until then this process alone. Under `mpiexec`, or `srun` with MPI, they are MPI's from the
  start.
- A process is alone if no launcher started it, if it runs in the shell of `srun --pty`, or if a rank started
  it through `multiprocessing`, `subprocess` or a `DataLoader`.

`comm="torch"` is the default group of `torch.distributed`, or torchrun's workers if there is none yet, or
else this process. Neither it nor `comm="self"` loads MPI.

A rank's share of its host
--------------------------

Without `threads=`, a rank has at least one thread, and otherwise the least of these counts:

- The cores that it is bound to.
- Slurm's `--cpus-per-task`, divided among torchrun's workers in that task.
- The job's cores on the host, divided among the ranks or workers there. Those cores are the launcher's own,
  within Slurm's allocation and the quota of any control group. Wrapper scripts make no difference.

The free memory of a host is what the kernel reports as available, within the limits of control groups of
version 1 or 2. What a group uses counts against its limit, except for caches that the kernel can drop. Each
rank has an equal share.

Slurm
-----

`srun --mpi=list` shows the protocols. The MPICH of the `mpich` extra is refused with `none` and `pmix`, and
Open MPI with `none`. Such tasks can still open a store with `mode="r"`, each on its own, use `Loader(rank=,
world_size=)`, and do anything with `comm="self"`. Lightning's tasks need no MPI, since they become torch's
ranks. If your library was built to work with an option that is refused, set `DOSNA_LIKE_COMM=mpi`.

With the `mpich` extra, importing `dosna_like` sets `MPIR_CVAR_CH4_NETMOD=ofi` unless you have set that
variable. Set it yourself if your program imports `mpi4py` first. Without it that MPICH sends Slurm addresses
of several kilobytes, and a job sometimes hangs as it starts, with "mpi/pmi2: value not properly terminated in
client request".

Torch's ranks
-------------

The ranks talk over Gloo connections of their own, and use your group only for its key-value store. So its
backend need not take CPU tensors, and your own collectives may be in flight. NCCL itself has not been run.
Gloo uses the address of the host's name; set GLOO_SOCKET_IFNAME if the other hosts cannot reach that.

Under torchrun, `init_process_group` may come before, after or never, and open handles outlive
`destroy_process_group`. A `DataLoader`'s workers and other child processes are no ranks. A `Loader`,
`shard()` or `regions()` that would give all the data to the children of each rank raises `CollectiveError`.

Clusters, datasets, tables and loaders that are made before Lightning starts its workers find those
afterwards, with these exceptions:

- The rank that runs `prepare_data`, or a function marked `rank_zero_only`, is on its own there, with any
  handle and under any launcher.
- `shard()` and `regions()` raise in a worker that has no process group yet. Call them in `setup()` or later.
- A writer's `with` block, or a pass of a loader, raises if the workers start while it is open. Begin it in a
  hook, or after `fit()`.
- A cluster in memory or on S3 can then only be read. To write, open it in `setup()` or later.
- With `ddp_spawn`, datasets, tables and loaders reach the workers as pickles, which can be read. Open a
  cluster or a pool again in `setup()`.

When a rank ends
----------------

A task of `mpiexec` or `srun` that ends without having used MPI starts it then, since the other ranks may be
waiting for it. So an uncaught exception in one task ends them all. A rank that calls `sys.exit` with a
failure ends the job within ten seconds, even if the others wait in an MPI call of your own. To see that
status, we wrap `sys.exit` under a launcher.

On torch's ranks, a rank that ends waits for nobody. Those that wait for it in a collective call raise
`CollectiveError`, which names it if it exited under torchrun.

These cases are beyond our reach:

- An MPI call of your own waits for a rank that has exited with status 0.
- A rank that ends through `os._exit(0)` ends the job, but the launcher may report success.
- The others wait in `MPI_Init` for a rank that exits cleanly before any MPI call, if it never imported
  `dosna_like` or was not started directly by `srun` or by MPICH's or Open MPI's launcher. Under `srun`
  without `-K`, they also wait for such a rank that exits with a failure, and for one that is killed.
- On torch's ranks, the others wait out the process group's timeout for a rank that exits cleanly before its
  first collective call. They do not if it had imported `dosna_like`, and either torchrun started it directly
  or it had a process group at MASTER_ADDR.
"""

from dosna_like._comm.choice import group_of
from dosna_like._comm.group import Group
from dosna_like._comm.guard import ALONE

__all__ = ["ALONE", "Group", "group_of"]
