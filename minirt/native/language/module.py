"""The LLVM module of one compilation unit, and how declared types are represented in it."""

from collections.abc import Sequence

from llvmlite import ir

from minirt.native.language.declarations import Declaration, Definition
from minirt.native.language.intrinsics import I64, declare
from minirt.native.language.operators import llvm_type
from minirt.native.language.structs import CInteger, Declared, Signature
from minirt.native.loader import object_code


def kind_of(declared: Declared) -> type:
    """The kind of a value that is read from a field, a parameter or a result."""
    return declared if isinstance(declared, type) else int


def stored_type(declared: Declared) -> ir.Type:
    """Bools and `None` cross calls and lie in memory as words."""
    if isinstance(declared, CInteger):
        return ir.IntType(8 * declared.nbytes)
    return I64 if declared is bool else llvm_type(kind_of(declared))


def function_type(signature: Signature) -> ir.FunctionType:
    parameters = [stored_type(each) for each in signature.parameters]
    return ir.FunctionType(stored_type(signature.result), parameters)


class Module:
    def __init__(self, functions: Sequence[Definition], *, checked: bool) -> None:
        self.code = ir.Module()
        self.code.triple = object_code.cpu_description()[0]
        self.code.data_layout = object_code.data_layout()
        self.checked = checked
        self.undefined = list(functions)
        """The functions whose bodies are still to be emitted."""
        self._declared: dict[Declaration, ir.Function] = {}

    def declare(self, function: Declaration) -> ir.Function:
        if function not in self._declared:
            name = function.symbol if isinstance(function, Definition) else function.source.__name__
            if isinstance(function, Definition) and not function.is_exported:
                name += f".{len(self._declared)}"  # closures share their name
                self.undefined.append(function)
            wanted = function_type(function.signature)
            declared = self._declared[function] = declare(self.code, name, wanted)
            if declared.ftype != wanted:
                raise TypeError(f"{name} is declared with two signatures")
            declared.attributes.add("nounwind")
        return self._declared[function]

    def emit_abort(self, builder: ir.IRBuilder, message: str) -> None:
        """Print the message and end the process."""
        text = bytearray(message.encode() + b"\n")
        constant = ir.Constant(ir.ArrayType(ir.IntType(8), len(text)), text)
        variable = ir.GlobalVariable(self.code, constant.type, self.code.get_unique_name("message"))
        variable.initializer, variable.global_constant = constant, True
        arguments = [ir.IntType(32)(2), builder.ptrtoint(variable, I64), I64(len(text))]
        write = ir.FunctionType(I64, [argument.type for argument in arguments])
        builder.call(declare(self.code, "write", write), arguments)
        builder.call(declare(self.code, "abort", ir.FunctionType(I64, [])), [])
        builder.unreachable()
