"""The hot real functions, as inline LLVM code for scalars or vectors of floats or doubles.

Each one reduces its argument to a short interval and evaluates a polynomial there. There are no
tables, and no branches but those that leave huge arguments to the C library.
"""

from collections.abc import Callable

from minirt.compile.llvm.vector_math import exponentials, powers, trigonometry
from minirt.compile.llvm.vector_math.reals import Real

FUNCTIONS: dict[str, Callable[..., Real]] = {
    "exponential": exponentials.exp,
    "exponential_minus_one": exponentials.expm1,
    "log": exponentials.log,
    "log_plus_one": exponentials.log1p,
    "tanh": exponentials.tanh,
    "logistic": exponentials.logistic,
    "erf": exponentials.erf,
    "sine": trigonometry.sin,
    "cosine": trigonometry.cos,
    "tan": trigonometry.tan,
    "asin": trigonometry.asin,
    "acos": trigonometry.acos,
    "atan2": trigonometry.atan2,
    "power": powers.power,
    "cbrt": powers.cbrt,
    "hypot": powers.hypot,
    "remainder": powers.fmod,
}
"""By their names in the IR. `docs/reference/numerics.md` gives the largest error of each."""
NEED_FMA = {"power": "pow", "remainder": "fmod"}
"""Without the CPU's fused multiply-add, these of the C library are faster."""
