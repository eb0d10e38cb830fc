"""`csr_array`: a pytree of the entries, their structure and the exchange plan."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike, DTypeLike

from minirt.arrays.array import Array, from_storage
from minirt.arrays.device_put import Place
from minirt.core.dtypes import host_array, storage_dtype
from minirt.core.tree_util import tree_map
from minirt.core.validation import as_int64s
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.sharding.named_sharding import NamedSharding
from minirt.sparse import blocks, planning
from minirt.tracing import is_tracing
from minirt.tracing.eager import stacked

if TYPE_CHECKING:
    import scipy.sparse


@dataclasses.dataclass(init=False, repr=False, eq=False)
class csr_array:
    """A sparse matrix in compressed rows, on the devices.

    `m` is whatever `scipy.sparse.csr_array` takes, with `shape` and `dtype` as there, or another
    `csr_array`. It is copied. `device=P("x")` shards the rows evenly. Without `device` the matrix
    is placed as a new vector with an element for each row would be.

    It can be an argument or a result of `jit`, and be saved in a checkpoint.
    """

    data: Array
    """The stored values, row by row. They may be changed, which keeps the exchange plan."""
    _structure: blocks.Structure
    _counts: blocks.Counts = dataclasses.field(metadata={"static": True})
    _is_transposed: bool = dataclasses.field(metadata={"static": True})

    is_pytree: ClassVar = True
    ndim: ClassVar = 2
    __array_ufunc__: ClassVar = None  # so that arrays leave their operators to this class

    def __init__(
        self,
        m: object,
        shape: Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
        *,
        device: Place = None,
    ) -> None:
        if isinstance(m, csr_array):
            device, m = m.sharding if device is None else device, m.to_scipy()
        matrix = planning.checked(m, shape, dtype)
        sharding = planning.row_sharding(device, matrix.shape[0])
        self.data, self._structure, self._counts = planning.from_whole(matrix, sharding)
        self._is_transposed = False

    @classmethod
    def _of(cls, planned: planning.Planned, is_transposed: bool = False) -> csr_array:
        self = object.__new__(cls)
        self.data, self._structure, self._counts = planned
        self._is_transposed = is_transposed
        return self

    def _with(self, data: Array, *, transpose: bool = False) -> csr_array:
        planned = data, tree_map(_twin, self._structure), self._counts
        return self._of(planned, self._is_transposed != transpose)

    @classmethod
    def from_local_rows(cls, rows: object, shape: Sequence[int], *, device: Place) -> csr_array:
        """The matrix of which each process gives the rows that its own devices are to hold.

        All processes call this. `rows` has all the columns, and any number of rows, which are
        spread evenly over the process's devices. No process ever holds the whole.
        """
        if len(shape := as_int64s(shape, "shape", 0)) != 2:
            raise InvalidArgumentError(f"A csr_array has two dimensions, not the shape {shape}.")
        planned = planning.from_local_rows(rows, shape, planning.row_sharding(device, shape[0]))
        return cls._of(planned)

    def _run(self, program: Callable[..., Any], *arguments: object) -> Any:
        shape = self.data.shape if isinstance(self.data, Array) else np.shape(self.data)
        if shape != (self.nnz,):
            raise InvalidArgumentError(
                f"data was given the shape {shape}, but the matrix has {self.nnz} stored values. "
                "Assign a vector of that length, or make a new csr_array."
            )
        return program(self._counts, [self.data, *self._structure], *arguments)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        rows, columns = sum(self._counts.rows), sum(self._counts.columns)
        return (columns, rows) if self._is_transposed else (rows, columns)

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the values."""
        return self.data.dtype

    @property
    def nnz(self) -> int:
        """The number of stored values, with any zeros and duplicates among them."""
        return sum(self._counts.entries)

    @property
    def sharding(self) -> NamedSharding:
        """That of a product with a vector."""
        return self._structure.offsets.sharding

    @property
    def T(self) -> csr_array:
        """The transpose, which shares `data`. `csr_array(a.T)` multiplies faster."""
        return self._with(self.data, transpose=True)

    def transpose(self) -> csr_array:
        """The same as `T`."""
        return self.T

    def __repr__(self) -> str:
        return (
            f"<minirt csr_array of {self.dtype}, shape {self.shape}, with {self.nnz} stored "
            f"values in {len(self._counts.rows)} block(s)>"
        )

    def __matmul__(self, x: ArrayLike) -> Array:
        dense = _dense(x)
        if dense.ndim not in (1, 2) or dense.shape[0] != self.shape[1]:
            raise InvalidArgumentError(
                f"A sparse matrix of shape {self.shape} cannot multiply an array of shape "
                f"{dense.shape}. Give a vector or a matrix with {self.shape[1]} rows."
            )
        result: Array = self._run(blocks.product, dense, self._is_transposed)
        return result

    def __rmatmul__(self, x: ArrayLike) -> Array:
        return (self.T @ _dense(x).T).T

    def dot(self, x: ArrayLike) -> Array:
        """The same as `self @ x`."""
        return self @ x

    matvec = dot

    def rmatvec(self, x: ArrayLike) -> Array:
        """The product of the conjugate transpose. With `matvec`, it lets SciPy's own solvers,
        such as `eigsh` and `lsqr`, take this matrix."""
        return (self.T @ _dense(x).conj()).conj()

    def _scaled(self, ufunc: np.ufunc, x: ArrayLike) -> csr_array:
        factor: Any = x if isinstance(x, int | float | complex) else _dense(x)
        rows, columns = self.shape
        shape = (1, 1, *np.shape(factor))[-max(2, np.ndim(factor)) :]
        if shape not in ((1, 1), (rows, 1), (1, columns)):
            raise InvalidArgumentError(
                f"A sparse matrix of shape {self.shape} is scaled by a number, a row or a column, "
                f"not by an array of shape {np.shape(factor)}. For a product, write @."
            )
        if shape != (1, 1):
            axis = (shape[0] == 1) != self._is_transposed
            factor = self._run(blocks.spread, factor.reshape(-1), axis)
        elif np.ndim(factor):
            factor = factor.reshape(())
        return self._with(ufunc(self.data, factor))

    def __mul__(self, x: ArrayLike) -> csr_array:
        return self._scaled(np.multiply, x)

    __rmul__ = __mul__

    def __truediv__(self, x: ArrayLike) -> csr_array:
        return self._scaled(np.true_divide, x)

    def __neg__(self) -> csr_array:
        return self._with(-self.data)

    def conj(self) -> csr_array:
        """With the complex conjugate of each value."""
        return self._with(self.data.conj().copy())

    def astype(self, dtype: DTypeLike) -> csr_array:
        """With each stored value converted. As in SciPy, duplicates are then added up."""
        converted = self._with(self.data.astype(dtype))
        if converted.dtype == self.dtype or not self._counts.has_duplicates:
            return converted
        if not is_tracing():
            return self.from_record(**converted.to_record(), sums_duplicates=True)
        if converted.dtype.kind in "biu":
            raise InvalidArgumentError(
                f"This matrix has duplicates, which a trace cannot add up as {converted.dtype}. "
                "Call astype outside jit, or SciPy's sum_duplicates() before csr_array."
            )
        return converted  # A trace cannot plan, and the sum of floats is the same later on.

    def copy(self) -> csr_array:
        """A matrix with `data` of its own."""
        return self._with(copy.copy(self.data))

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> csr_array:
        return self.copy()

    def __reduce__(self) -> Any:
        """It unpickles as SciPy's, as an `Array` does as NumPy's."""
        m = self.to_scipy()
        return type(m), ((m.data, m.indices, m.indptr), m.shape)

    def diagonal(self, k: int = 0) -> Array:
        """The elements `a[i, i + k]`."""
        k = operator.index(k)
        result: Array = self._run(blocks.diagonal, -k if self._is_transposed else k)
        return result

    def sum(self, axis: int | None = None, dtype: DTypeLike | None = None) -> Array:
        """The sum of all elements, or those of the columns (`axis=0`) or the rows (`axis=1`)."""
        dtype = storage_dtype(np.zeros(0, self.dtype).sum(dtype=dtype).dtype, "The sum")
        axes = normalize_axis_tuple((0, 1) if axis is None else axis, 2)
        if len(axes) == 2:
            return self.data.sum(dtype=dtype)
        result: Array = self._run(blocks.sums, axes[0] != self._is_transposed, dtype)
        return result

    def toarray(self) -> Array:
        """The dense matrix, which is sharded as this one is."""
        result: Array = self._run(blocks.dense)
        return result.T if self._is_transposed else result

    def to_scipy(self) -> scipy.sparse.csr_array:
        """The whole matrix on the host. In a job, all processes call this for a sharded one."""
        import scipy.sparse  # slow to import

        data, columns, lengths = map(planning.on_host, self._run(blocks.unplanned))
        index = np.int32 if max(self.nnz, *self.shape) < 2**31 else np.int64
        offsets = np.cumulative_sum(lengths, dtype=index, include_initial=True)
        kind = scipy.sparse.csc_array if self._is_transposed else scipy.sparse.csr_array
        return kind((data, columns.astype(index), offsets), self.shape).tocsr()

    def to_record(self) -> dict[str, Any]:
        """What a checkpoint stores. It has no plan, which holds for one mesh only."""
        arrays = dict(zip(("data", "columns", "lengths"), self._run(blocks.unplanned), strict=True))
        return arrays | {"width": sum(self._counts.columns), "is_transposed": self._is_transposed}

    @classmethod
    def from_record(cls, *, is_transposed: bool, **parts: Any) -> csr_array:
        """The inverse of `to_record`, on the mesh where its arrays now lie."""
        return cls._of(planning.from_unplanned(**parts), is_transposed)


def _twin(x: Array) -> Array:
    """Another array on the same storage, which outlives a donation of the first."""
    return x if x.is_traced else from_storage(x.live_storage(), x.array_type, x.known_lengths)


def _dense(x: object) -> Array | np.ndarray:
    if isinstance(x, csr_array) or hasattr(x, "tocsr"):
        raise ArgumentTypeError(
            "Two sparse matrices cannot be combined on the devices. Combine them in SciPy, or "
            "call toarray() on one."
        )
    return as_dense(x, "The other operand")


def as_dense(x: object, what: str) -> Array | np.ndarray:
    x = stacked(x)
    return x if isinstance(x, Array) else host_array(x, what)
