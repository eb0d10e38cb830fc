"""Import mpi4py, which is optional, and which starts MPI."""

from types import ModuleType

from minirt.errors import FailedPreconditionError


class MissingMpiError(FailedPreconditionError, ImportError):
    """mpi4py, or an MPI library for it, is not installed."""


def load_mpi() -> ModuleType:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise MissingMpiError(
            "minirt.distributed needs mpi4py and an MPI library. In the checkout, run "
            "`pip install '.[mpi]'` and, unless the machine has its own MPI, `pip install mpich`. "
            f"({error})"
        ) from error
    return MPI
