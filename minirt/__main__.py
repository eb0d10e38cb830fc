"""Usage: python -m minirt [[--profile] SCRIPT [ARGUMENT ...]]

Run SCRIPT as Python would, with minirt.numpy in the place of numpy. Under mpiexec, the processes
share its large arrays. With no script, check the installation.

--profile  At the end, print where the time went, by operation and source line.
"""

import gc
import sys

from minirt.core.collector import collector_paused
from minirt.errors import Error

if __name__ == "__main__":
    if len(sys.argv) == 1:
        from minirt.runner.installation import check

        try:
            sys.exit(check())
        except Error as error:
            sys.exit(f"error: {error}")
    is_profiled = sys.argv[1] == "--profile" and len(sys.argv) > 2
    if sys.argv[1].startswith("-") and not is_profiled:
        is_asked = sys.argv[1] in ("-h", "--help")
        print(__doc__, end="", file=sys.stdout if is_asked else sys.stderr)
        sys.exit(0 if is_asked else 2)
    with collector_paused():
        from minirt.runner.script import run

        gc.freeze()  # The script's collections, and the last one, need not visit all that.
    if is_profiled:
        from minirt.runner.profiling import profiled

        run(sys.argv[2:], profiled())
    else:
        run(sys.argv[1:])
