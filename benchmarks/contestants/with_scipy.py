"""SciPy for sparse matrices, and Dask with its threads for stores."""

from benchmarks.sharded_numerics import peer_trial as prepare

__all__ = ["prepare"]
