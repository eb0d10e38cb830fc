"""numba's type inference, made to cope with variables that start as Python numbers."""

import collections

from numba import types
from numba.core import ir, typeinfer

from minirt.compile.kernels.containers import rewriting, unrolling
from minirt.compile.kernels.inference.context import KernelTyping
from minirt.compile.kernels.ir_tools import assignments, field, operation
from minirt.compile.kernels.weak_types import strong, without_literals


class Inferer(typeinfer.TypeInferer):
    """After `total = 0.0` and a loop that adds float32 values to it, `total` is float32.

    numba only ever widens a type, so it would keep all that it derived from the weak `total` on its
    first pass. Inference is therefore started again, from what such variables turned out to be.
    """

    def propagate(self, raise_errors: bool = True) -> list[Exception] | None:
        if not isinstance(self.context, KernelTyping):  # a function of numba's own
            return super().propagate(raise_errors)
        errors = self._settle() if self.context.follows_numpy else super().propagate(False)
        if raise_errors:
            unrolling.request(self.func_ir, self._type_of)
            rewriting.refuse_unpacking(self.func_ir, self._type_of)
        return super().propagate() if errors and raise_errors else errors

    def _type_of(self, name: str) -> types.Type | None:
        return self.typevars[name].type

    def typeof_expr(self, inst: ir.Assign, target: ir.Var, expr: ir.Expr) -> None:
        """A loop over keys is found before its body is typed, which would compile numba's dict."""

        def request(_: typeinfer.TypeInferer) -> None:
            if unrolling.has_keys(self.typevars[expr.value.name].type):
                unrolling.request(self.func_ir, self._type_of, is_early=True)

        if expr.op == "getiter" and field(expr, "loop_name"):
            request.loc = expr.loc  # type: ignore[attr-defined]
            self.constraints.append(request)
        super().typeof_expr(inst, target, expr)

    def _settle(self) -> list[Exception] | None:
        self._history: dict[str, set[types.Type]] = collections.defaultdict(set)
        self._merged = [
            a.target.name for a in assignments(self.func_ir) if operation(a.value) == "phi"
        ]
        start = {name: variable.type for name, variable in self.typevars.items()}
        while True:
            self._history.clear()
            errors = super().propagate(raise_errors=False)
            promoted = {
                name: self.typevars[name].type
                for name, kinds in self._history.items()
                if len(kinds) > 1 and any(kind != strong(kind) for kind in kinds)
            }
            if promoted.items() <= start.items():
                return errors
            start |= promoted
            self.refine_map.clear()
            for name, variable in self.typevars.items():
                variable.type = start.get(name)

    def get_state_token(self) -> list[types.Type | None]:
        """numba calls this between its passes."""
        for name in getattr(self, "_merged", ()):
            if (kind := self.typevars[name].type) is not None:
                self._history[name].add(without_literals(kind))
        return super().get_state_token()

    def add_type(self, var: str, tp: types.Type, loc: ir.Loc, unless_locked: bool = False) -> None:
        """numba's own containers hold NumPy's numbers."""
        if getattr(self.context, "follows_numpy", False):
            if type(tp) is types.List:
                tp = types.List(strong(tp.dtype), tp.reflected, tp.initial_value)
            elif type(tp) is types.Set:
                tp = types.Set(strong(tp.dtype), tp.reflected)
            elif type(tp) is types.DictType:
                tp = types.DictType(strong(tp.key_type), strong(tp.value_type), tp.initial_value)
        super().add_type(var, tp, loc, unless_locked)
