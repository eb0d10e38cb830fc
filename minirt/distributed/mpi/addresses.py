"""Where a job's processes can reach a server that another library starts in the first of them."""

import functools
import socket

from minirt.distributed.mpi.loading import load_mpi

LOOPBACK = "127.0.0.1"


@functools.cache
def address_of_first_process() -> tuple[str, int]:
    """Its host, which is the loopback if the job is on one machine, and a port that was free.

    Every process calls this.
    """
    load_mpi()
    from minirt.distributed.mpi.bootstrap import checked_communicator

    world = checked_communicator(None)
    hosts = world.allgather(socket.gethostname())
    host, port = LOOPBACK if len(set(hosts)) == 1 else hosts[0], 0
    if world.rank == 0:
        with socket.socket() as probe:
            probe.bind((host if host == LOOPBACK else "", 0))
            port = probe.getsockname()[1]
    return host, world.bcast(port)
