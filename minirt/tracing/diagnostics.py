"""The errors of using a traced value as if it had data."""

import contextlib
import linecache
import re
from collections.abc import Iterator

from minirt.core.python_code import package_of, users_frame
from minirt.errors import ArgumentTypeError, FailedPreconditionError

_CURES = {
    "truth": (
        "as a truth value (in if, while, and, or, not or assert)",
        "Use minirt.cond, minirt.while_loop or mnp.where, or name the argument that it depends on "
        "in jit's static_argnums.",
    ),
    "index": (
        "as a Python integer (a shape, an axis, a range or a slice's bound)",
        "Name the argument that it depends on in jit's static_argnums. To loop, use "
        "minirt.fori_loop; for a moving window, x[start + mnp.arange(length)].",
    ),
    "number": (
        "as a Python number (float, int or item)",
        "Keep it an array and return it, or name the argument that it depends on in jit's "
        "static_argnums.",
    ),
    "storage": (
        "as if it lay on the devices",
        "To call a shard_map or a minirt.kernel here, give it out_shapes=, or else drop the jit. "
        "In place of device_put, use with_sharding_constraint.",
    ),
    "data": (
        "where its data is needed",
        "Use minirt.numpy's functions on it, or return it and go on outside jit.",
    ),
    "store": (
        "as a value for a NumPy array",
        "Make that array with minirt.numpy, as in mnp.zeros for np.zeros.",
    ),
}
_OR_A_KERNEL = "For loops and branches over elements, use minirt.kernel in place of jit."


def users_line() -> str:
    frame = users_frame()
    path, number = frame.f_code.co_filename, frame.f_lineno
    return f'File "{path}", line {number}\n    {linecache.getline(path, number).strip()}'


def concretization_error(value: str, use: str) -> ArgumentTypeError:
    how, cure = _CURES[use]
    if use == "data":
        cure += " An array that it indexes or is stored in must be minirt.numpy's too."
    if use != "storage":
        cure += f" {_OR_A_KERNEL}"
    return ArgumentTypeError(
        f"{value} has no value while jit traces the function, but it is used {how}.\n"
        f"  {users_line()}\n{cure}"
    )


def data_dependent_shape_error(what: str) -> ArgumentTypeError:
    return ArgumentTypeError(
        f"The shape of {what} depends on the data, which jit does not have while it traces.\n"
        f"  {users_line()}\nUse mnp.where(mask, x, fill), which keeps the shape, do this "
        "outside jit, or use minirt.kernel in place of jit."
    )


@contextlib.contextmanager
def explaining_foreign_errors() -> Iterator[None]:
    """Around a traced function: NumPy and numba refuse a tracer in words that name no cure."""
    try:
        yield
    except Exception as error:
        if package_of(type(error)) == "numba":
            raise ArgumentTypeError(
                "jit traces this function, but it calls numba code, which cannot take a traced "
                "value. Use minirt.kernel in place of jit."
            ) from error
        if type(error) is TypeError and re.search(r"Traced\(|\bTracer\b", str(error)):
            raise ArgumentTypeError(
                f"A traced value is used where Python or NumPy needs a real one: {error}. Name the "
                f"argument that it depends on in jit's static_argnums. {_OR_A_KERNEL}"
            ) from error
        if type(error) is ValueError and isinstance(error.__cause__, ArgumentTypeError):
            how, cure = _CURES["store"]
            raise ArgumentTypeError(
                f"A traced value is used {how}. {cure} {_OR_A_KERNEL}"
            ) from error
        raise


def leak_error() -> FailedPreconditionError:
    return FailedPreconditionError(
        "A traced value is used outside the jit function, loop body or branch that made it.\n"
        f"  {users_line()}\nReturn it from there, in place of storing it."
    )
