"""One of each thing that a release lets users store, made through the public interface.

With a release installed, `python -m stored.values FOLDER` in `tests/` writes that release's files.
"""

import collections
import dataclasses
import functools
import pickle
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import scipy.sparse

import minirt as mrt
import minirt.numpy as mnp

ARRAY = np.arange(35, dtype=np.float32).reshape(7, 5) / 4
RAGGED = {0: (5, 0, 2), 1: (1, 4)}
SPARSE = scipy.sparse.csr_array(([1j, 2, 3, 0, 5], [4, 0, 4, 2, 1], [0, 3, 3, 4, 5]), (4, 6))
"""With a duplicate, unsorted indices, an empty row and a stored zero."""
Moments = collections.namedtuple("Moments", "first second")


@dataclasses.dataclass(frozen=True)
class State:
    weights: object
    moments: Moments
    step: int


def _raised(function):
    try:
        function()
    except mrt.Error as error:
        return error
    raise AssertionError("nothing was raised")


def _topology():
    devices = [mrt.DeviceDescription(id, id // 2048, "cpu", {"core": id}) for id in (0, 1, 2048)]
    return mrt.Topology("cpu", "minirt 0.1.0", devices)


def serializable():
    """The values that have bytes of their own."""
    mesh = mrt.AbstractMesh((2, 4), ("a", "b"))
    return {
        "assignment": mrt.DeviceAssignment([[3, 1], [0, 2]]),
        "topology": _topology(),
        "explicit_groups": mrt.ReplicaGroups([[0, 3], [2, 1]]),
        "iota_groups": mrt.parse_replica_groups("[4,2]<=[2,4]T(1,0)"),
        "mesh_axes_groups": mrt.MeshAxesReplicaGroups(mesh, ["b"]),
    }


def picklable():
    errors = [kind for kind in vars(mrt).values() if isinstance(kind, type)]
    errors = sorted((kind for kind in errors if issubclass(kind, mrt.Error)), key=repr)
    assignment = serializable()["assignment"]
    return {
        **serializable(),
        "spec": mrt.P("a", None, ("b", "c")),
        "shape_spec": mrt.ShapeSpec((3, None), np.complex64),
        "layout": mrt.Layout((0, 1)),
        "abstract_mesh": mrt.AbstractMesh((2, 4), ("a", "b")),
        "logical_id": assignment.logical_id_for_device(2),
        "enums": [mrt.StatusCode.ABORTED, mrt.HostBufferSemantics.MUTABLE_ZERO_COPY],
        "memory_stats": mrt.CompiledMemoryStats(1, 2, None, 0),
        "errors": {kind.__name__: kind("why") for kind in errors},
        "key_timeout": _raised(lambda: mrt.KeyValueStore().get("absent", 0)),
        "dict_result": mrt.kernel(lambda p: p, interpret=True)({"w": ARRAY, "b": 2}),
        "function": functools.partial(mrt.device_put, sizes={0: [3, 4]}),
    }


def mesh():
    return mrt.make_mesh((3, 2), ("x", "y"))


def host_values():
    return {
        "numbers": [1, -2.5, float("inf"), 1 - 2j, True, None, 2**70],
        "text": ("naïve", np.array(["a", "bc"])),
        "numpy": {0: ARRAY.T, 1: np.int8(-3), 2: np.array(["2020-02-29"], "datetime64[D]")},
    }


def checkpointed():
    def put(values, *spec, **options):
        return mrt.device_put(values, mrt.NamedSharding(mesh(), mrt.P(*spec)), **options)

    return {
        "placed": put(ARRAY, "x"),
        "computed": mnp.asarray(put(ARRAY, None, "y")) * 2,
        "ragged": put(ARRAY, "x", "y", sizes=RAGGED),
        "masked": (lambda x: x[x > 5])(mnp.asarray(put(ARRAY.ravel(), "x"))),
        "bfloat16": put(ARRAY.astype(ml_dtypes.bfloat16), ("x", "y")),
        "scalar": mnp.asarray(put(ARRAY, "x")).sum(),
        "one device": mrt.device_put(ARRAY > 4, mrt.devices()[1]),
        "dataclass": State(put(ARRAY), Moments(put(ARRAY[0], "y"), 0.5), 7),
        "dict result": picklable()["dict_result"],
        **host_values(),
    }


def sparse_matrices():
    sharded = mrt.sparse.csr_array(SPARSE, device=mrt.NamedSharding(mesh(), mrt.P("x")))
    return {"sharded": sharded, "transposed": sharded.T, "whole": mrt.sparse.csr_array(SPARSE)}


def named_results(xp, x):
    square = x[:5] @ x[:5].T
    of_linalg = (
        getattr(xp.linalg, name)(square) for name in ("eig", "eigh", "qr", "slogdet", "svd")
    )
    return [*of_linalg, xp.unique_all(x), xp.unique_counts(x), xp.unique_inverse(x)]


def write(folder):
    sharding = mrt.NamedSharding(mrt.make_mesh((2,), "x"), mrt.P("x"))
    mrt.save(folder / "array.npy", mrt.device_put(ARRAY, sharding))
    for name, value in serializable().items():
        (folder / f"{name}.bin").write_bytes(value.serialize())
    (folder / "values.pickle").write_bytes(pickle.dumps(picklable()))
    mrt.save_checkpoint(folder / "checkpoint", checkpointed())
    arrays = {name: checkpointed()[name] for name in ("placed", "computed", "bfloat16")}
    others = {"network": mrt.Network(1e-6, 1e9, 4), "mesh": mesh(), "function": mnp.sum}
    (folder / "arrays.pickle").write_bytes(pickle.dumps(arrays | others))
    results = named_results(mnp, mnp.asarray(ARRAY, device=sharding))
    (folder / "results.pickle").write_bytes(pickle.dumps(results))
    mrt.save_checkpoint(folder / "sparse_checkpoint", sparse_matrices())
    (folder / "sparse.pickle").write_bytes(pickle.dumps(sparse_matrices()))
    with mrt.profile(folder / "trace.json") as profile:
        mrt.kernel(lambda x: x, interpret=True)(1)
    (folder / "trace.json").unlink()
    (folder / "summary.pickle").write_bytes(pickle.dumps(profile.summary()))


if __name__ == "__main__":
    from stored import values  # a checkpoint names a dataclass by its module

    mrt.set_default_client(mrt.Client(6))
    values.write(Path(sys.argv[1]))
