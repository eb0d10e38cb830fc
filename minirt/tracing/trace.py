"""A trace records operations on global arrays as one device's program.

Partitions are known while tracing, so the rules compute all geometry on the host, as vectors
over devices. What differs between devices reaches the program through one table of int64s.
"""

import contextlib
import dataclasses
import sys
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minirt.arrays.array import Array, from_storage, partition_of
from minirt.arrays.auto_shard import auto, sharding_for
from minirt.arrays.device_put import as_sharding
from minirt.arrays.view import SCALAR
from minirt.compile import ir
from minirt.core.dtypes import host_array
from minirt.errors import FailedPreconditionError, InvalidArgumentError
from minirt.sharding.current_mesh import get_mesh
from minirt.sharding.mesh import Mesh
from minirt.sharding.named_sharding import NamedSharding
from minirt.sharding.partition import Axes, Integers, Partition, device_groups
from minirt.sharding.partition_spec import PartitionSpec
from minirt.tracing.diagnostics import concretization_error, leak_error

WEAK_DTYPES: dict[type, ir.DType] = {kind: np.dtype(kind) for kind in (int, float, complex)}


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """A value from outside the trace: operand `index` of each call or, without one, a constant."""

    value: Any
    index: int | None = None
    is_placed: bool = False
    """Whether it lies on the trace's mesh. If not, the host puts it wherever it is needed."""


@dataclasses.dataclass(frozen=True)
class Input:
    """A parameter of the program: `source`, as the host must pass it."""

    source: Source
    dtype: ir.DType
    partition: Partition


@dataclasses.dataclass(eq=False)
class Scope:
    """The whole function, a loop's body or a branch."""

    known: dict[Hashable, ir.Value] = dataclasses.field(default_factory=dict)
    """The results of exchanges, so that none is made twice."""


@dataclasses.dataclass(frozen=True)
class Destination:
    """Where and how a trace's program runs."""

    mesh: Mesh
    is_mesh_requested: bool = False
    """Whether the function has named the mesh, which then cannot change again."""
    is_interpreted: bool = False


class Retrace(BaseException):
    """Starts the trace again, for `target`. Users' `except Exception` must let it pass."""

    def __init__(self, target: Destination) -> None:
        self.target = target


class Trace:
    def __init__(self, name: str, target: Destination, *, is_eager: bool) -> None:
        self.name = name
        self.target, self.mesh = target, target.mesh
        self.is_eager = is_eager
        """If so, lengths and numbers are run-time values, so that one program serves all shapes."""
        self.builder = ir.Builder(name)
        self.inputs: dict[Input, ir.Value] = {}
        self.scopes = [Scope()]
        self.columns: list[Integers] = []
        """Of the table, which has a row for each device."""
        self.table: ir.Value | None = None
        self.spellings: dict[tuple[Axes, ...], NamedSharding] = {}
        """The caller's own shardings, which results take so that they compare equal."""
        self._integers: dict[bytes, ir.Value] = {}
        self._captured: dict[int, Source] = {}

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        self.scopes.append(Scope())
        try:
            yield
        finally:
            self.scopes.pop()

    def integer(self, values: int | np.integer[Any] | Integers) -> ir.Length:
        """A length that is `values[p]` on the device at position `p`, or the same on all."""
        column = np.empty(self.mesh.size, np.int64)
        column[:] = values
        if not self.is_eager and (column == column[0]).all():
            return int(column[0])
        # An eager trace shares no entries, or its program would depend on which are equal.
        key = column.tobytes()
        if self.is_eager or key not in self._integers:
            entry = self._table_slice([column])
            self._integers[key] = self.builder.emit(
                "reshape", [entry], [ir.Type(ir.INDEX)], depth=0
            )[0]
        return self._integers[key]

    def scalar(self, values: int | np.integer[Any] | Integers) -> ir.Value:
        return self.builder.size_value(self.integer(values))

    def vector(self, rows: ArrayLike) -> ir.Value:
        """An int64 vector that is `rows[p]` on the device at position `p`, or the same on all."""
        matrix = np.asarray(rows, np.int64)
        if matrix.ndim == 1 and not self.is_eager:
            return self.builder.constant(matrix)
        return self._table_slice(np.broadcast_to(matrix, (self.mesh.size, matrix.shape[-1])).T)

    def _table_slice(self, columns: Sequence[Integers] | Integers) -> ir.Value:
        if self.table is None:
            self.table = self.builder.parameter(ir.INDEX, [None])
        attrs = {"starts": (len(self.columns),), "strides": (1,)}
        self.columns.extend(columns)
        types = [ir.Type(ir.INDEX, (len(columns),))]
        return self.builder.emit("slice", [self.table], types, attrs, depth=0)[0]

    def block_length(self, partition: Partition, dim: int) -> ir.Length:
        return self.integer(
            partition.sizes(dim) if partition.is_sharded(dim) else partition.shape[dim]
        )

    def block_shape(self, partition: Partition) -> ir.Shape:
        return tuple(self.block_length(partition, dim) for dim in range(partition.ndim))

    def group(self, axes: Axes) -> ir.Groups:
        return device_groups(self.mesh, axes)

    def recall(self, key: Hashable) -> ir.Value | None:
        return next((scope.known[key] for scope in self.scopes if key in scope.known), None)

    def remember(self, key: Hashable, value: ir.Value) -> ir.Value:
        self.scopes[-1].known[key] = value
        return value

    def read(self, source: Source, dtype: ir.DType, partition: Partition) -> ir.Value:
        is_literal = (
            source.index is None and not partition.ndim and not isinstance(source.value, Array)
        )
        if is_literal and not self.is_eager:
            return self.builder.constant(source.value, dtype)
        key = Input(source, dtype, partition)
        if key not in self.inputs:
            shape = [None] * partition.ndim if self.is_eager else self.block_shape(partition)
            self.inputs[key] = self.builder.parameter(dtype, shape)
        return self.inputs[key]

    def operand(self, value: Any, index: int | None) -> "Tracer":
        """`value`, an `Array`, a NumPy array or a Python number, as it enters the trace."""
        x = self._entered(value, index)
        if isinstance(value, np.ndarray) or (isinstance(value, Array) and not value.is_scalar):
            x._owner = None
        return x

    def _entered(self, value: Any, index: int | None) -> "Tracer":
        if type(value) in WEAK_DTYPES:
            dtype = WEAK_DTYPES[type(value)]
            if type(value) is int and value.bit_length() >= 64:
                dtype, index = np.dtype(np.uint64) if 0 < value < 2**64 else dtype, None
            return Tracer(Source(value, index), Partition(self.mesh, (), ()), dtype, weak=True)
        if not isinstance(value, Array):
            value = host_array(value, "An operand")
            source = Source(value.copy() if index is None else value, index)
            x = Tracer(source, Partition.replicated(self.mesh, value.shape), value.dtype)
            if index is None and x.ndim == 1 and x.dtype == ir.INDEX and not self.is_eager:
                x.is_iota = np.array_equal(value, np.arange(len(value)))
            return x
        partition = partition_of(value)
        is_placed = partition.mesh == self.mesh
        if is_placed:
            self.spellings.setdefault(partition.axes, value.sharding)
        else:
            if _rank(partition.mesh) > _rank(self.mesh) and not self.target.is_mesh_requested:
                raise Retrace(dataclasses.replace(self.target, mesh=partition.mesh))
            shared = set(self.mesh.axis_names)
            axes = [names if shared.issuperset(names) else () for names in partition.axes]
            partition = Partition.even(self.mesh, axes, partition.shape)
        if index is not None:
            return Tracer(Source(None, index, is_placed), partition, value.dtype)
        kept = from_storage(value.live_storage(), value.array_type, value.block_lengths())
        source = self._captured.setdefault(id(kept.storage), Source(kept, None, is_placed))
        return Tracer(source, partition, value.dtype)

    def sharding_for(self, place: Any) -> NamedSharding:
        """`place` as a sharding on this trace's mesh, which may have to change for that."""
        if isinstance(place, PartitionSpec) and self.mesh.axis_names and get_mesh() is None:
            return NamedSharding(self.mesh, place)
        sharding = as_sharding(place)
        if sharding.mesh == self.mesh:
            return sharding
        if self.target.is_mesh_requested or not (self.is_eager or self.mesh.size == 1):
            raise InvalidArgumentError(
                f"{self.name} is traced on {self.mesh} of devices "
                f"{self.mesh.device_ids.ravel().tolist()}, but asks for {place!r}. One launch has "
                "one mesh: use a spec on that mesh, or call device_put outside the function."
            )
        raise Retrace(dataclasses.replace(self.target, mesh=sharding.mesh, is_mesh_requested=True))


def _rank(mesh: Mesh) -> tuple[int, bool]:
    return mesh.size, bool(mesh.axis_names)


def widest_mesh(meshes: Sequence[Mesh]) -> Mesh:
    """Where arrays on these meshes meet."""
    return max(meshes, key=_rank)


class Tracer(Array):
    """A global array inside a trace. It has a shape, a dtype and a partition, but no data."""

    __slots__ = ("_dtype", "_origin", "_scope", "is_iota", "partition", "sliced_from", "weak")
    __hash__ = None  # type: ignore[assignment]
    is_traced = True
    partition: Partition  # type: ignore[assignment]

    def __init__(
        self,
        origin: ir.Value | Source,
        partition: Partition,
        dtype: DTypeLike | None = None,
        *,
        weak: bool = False,
    ) -> None:
        self._origin = origin
        self._dtype = origin.dtype if isinstance(origin, ir.Value) else np.dtype(dtype)
        self._scope = current_trace().scopes[-1]
        self._data = self._root = None
        self._owner = None if partition.axes else SCALAR
        self.partition = partition
        self.weak = weak
        """Whether it stands for a Python number, whose dtype yields to an array's."""
        self.is_iota = False
        """Whether it is known to be `arange(len(self))`."""
        self.sliced_from: tuple[Tracer, Sequence[int]] | None = None
        """The array of which it is a contiguous slice, and where it starts there."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A user's `isinstance` takes a traced Python number for one, and so the same branch."""
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__") == "abc":
            frame = frame.f_back
        is_ours = str(frame.f_globals.get("__name__")).partition(".")[0] == "minirt"
        return type(self) if is_ours or not self.weak else type(np.zeros((), self._dtype).item())

    def is_in_scope(self) -> bool:
        return active.trace is not None and self._scope in active.trace.scopes

    @property
    def origin(self) -> ir.Value | Source:
        if not self.is_in_scope():
            raise leak_error()
        return self._origin

    @property
    def value(self) -> ir.Value:
        """This device's block."""
        origin = self.origin
        if isinstance(origin, ir.Value):
            return origin
        return current_trace().read(origin, self._dtype, self.partition)

    @property
    def unplaced(self) -> Source | None:
        """Its source, if the host can still choose its partition."""
        origin = self.origin
        return origin if isinstance(origin, Source) and not origin.is_placed else None

    @property
    def literal(self) -> Any:
        """The number that it is in every call, or None."""
        source = self.unplaced
        is_known = source and source.index is None and not isinstance(source.value, Array)
        return source.value if source and is_known and not self.ndim else None

    def assign(self, other: Any) -> None:
        other = lift(other)
        if self._scope is not current_trace().scopes[-1]:
            raise FailedPreconditionError(
                "A loop's body or a branch changes an array from outside in place. Pass the array "
                "in as state or as an operand, and return it."
            )
        self._origin, self.partition, self.is_iota = other.origin, other.partition, other.is_iota
        self._dtype, self.weak, self.sliced_from = other.dtype, other.weak, other.sliced_from

    def __copy__(self) -> "Tracer":
        twin = Tracer(self.origin, self.partition, self._dtype, weak=self.weak)
        twin.is_iota, twin.sliced_from = self.is_iota, self.sliced_from
        twin._owner = SCALAR if self.is_scalar else None
        return twin

    @property  # type: ignore[misc]
    def shape(self) -> tuple[int, ...]:
        return self.partition.shape

    @property  # type: ignore[misc]
    def dtype(self) -> ir.DType:
        return self._dtype

    @property
    def ndim(self) -> int:
        return self.partition.ndim

    @property
    def sharding(self) -> NamedSharding:
        spelt = active.trace and active.trace.spellings.get(self.partition.axes)
        return spelt or NamedSharding.of(self.partition)

    def block_sizes(self, dim: int) -> tuple[int, ...]:
        return self.partition.lengths[dim]

    def is_deleted(self) -> bool:
        return False

    def block_until_ready(self) -> "Tracer":
        return self

    def _refuse(self, use: str) -> NoReturn:
        raise leak_error() if active.trace is None else concretization_error(repr(self), use)

    def __getattr__(self, name: str) -> NoReturn:
        """Reached when one of `Array`'s methods looks for the data."""
        if name in ("_base", "storage", "array_type", "known_lengths"):
            self._refuse("storage")
        raise AttributeError(f"'Array' object has no attribute {name!r}")

    def __bool__(self) -> NoReturn:
        self._refuse("truth")

    def __index__(self) -> NoReturn:
        self._refuse("index")

    def item(self, *index: Any) -> NoReturn:
        self._refuse("number")

    def _here(self) -> NoReturn:
        self._refuse("data")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        self._refuse("data")

    def __format__(self, format_spec: str) -> str:
        return repr(self)

    def __str__(self) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return f"Traced({self.dtype}{list(self.shape)}, spec={self.sharding.spec})"


class _Active(threading.local):
    trace: Trace | None = None


active = _Active()


def is_tracing() -> bool:
    return active.trace is not None


def current_trace() -> Trace:
    if active.trace is None:
        raise leak_error()
    return active.trace


def lift(x: Any) -> Tracer:
    """`x` as a value of the current trace. Anything but a `Tracer` is a constant of it."""
    return x if isinstance(x, Tracer) else current_trace().operand(x, None)


def partition_for(shape: Sequence[int], device: Any = None) -> Partition:
    """The even partition of `shape` in a place. None stands for replicated."""
    trace = current_trace()
    if device is None and auto.mesh == trace.mesh:
        device = sharding_for(shape, trace.mesh)
    if device is None:
        return Partition.replicated(trace.mesh, shape)
    sharding = trace.sharding_for(for_rank(device, len(shape)))
    axes = sharding.tiling(len(shape), "The array").axes
    trace.spellings[axes] = sharding
    return Partition.even(trace.mesh, axes, shape)


def for_rank(device: Any, ndim: int) -> Any:
    """Lets `device=x.device` serve for an array of fewer dimensions than `x`."""
    if isinstance(device, NamedSharding) and len(device.spec) > ndim:
        return NamedSharding(device.mesh, PartitionSpec(*list(device.spec)[:ndim]))
    return device
