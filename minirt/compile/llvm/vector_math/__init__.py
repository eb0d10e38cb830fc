"""The hot real functions, as inline LLVM code for scalars or vectors of floats or doubles.

Each one reduces its argument to a short interval and evaluates a polynomial there. There are no
tables, and no branches but those that leave huge arguments to the C library.
"""

from collections.abc import Callable

from llvmlite import ir

from minirt.compile.llvm.vector_math import exponentials, powers, trigonometry
from minirt.compile.llvm.vector_math.reals import Real

_FUNCTIONS_AND_ULPS: dict[str, tuple[Callable[..., Real], float]] = {
    "exp": (exponentials.exp, 1.5),
    "expm1": (exponentials.expm1, 2.5),
    "log": (exponentials.log, 1),
    "log1p": (exponentials.log1p, 1),
    "tanh": (exponentials.tanh, 3),
    "logistic": (exponentials.logistic, 3),
    "erf": (exponentials.erf, 2),
    "sin": (trigonometry.sin, 3),
    "cos": (trigonometry.cos, 3),
    "tan": (trigonometry.tan, 4),
    "asin": (trigonometry.asin, 3),
    "acos": (trigonometry.acos, 3),
    "atan2": (trigonometry.atan2, 2.5),
    "pow": (powers.power, 1),
    "cbrt": (powers.cbrt, 1),
    "hypot": (powers.hypot, 1.5),
    "fmod": (powers.fmod, 0),
}


def _emitter(function: Callable[..., Real]) -> Callable[..., ir.Value]:
    return lambda builder, *operands: function(*(Real(builder, x) for x in operands)).value


FUNCTIONS = {name: _emitter(function) for name, (function, _) in _FUNCTIONS_AND_ULPS.items()}
"""By their names in C. Each takes a builder and its operands."""
MAX_ULPS = {name: ulps for name, (_, ulps) in _FUNCTIONS_AND_ULPS.items()}
"""The largest error of each function, in units of the last place of its result."""
NEED_FMA = frozenset({"pow", "fmod"})
"""Without the CPU's fused multiply-add, the C library's own are faster."""
