"""The runtime's language: what it computes, what it refuses, and when it compiles again."""

import ctypes
import itertools
import os
import runpy
import signal
import textwrap
import weakref

import pytest
from support import run_python

from minirt.native.language.functions import CompilationUnit, NativeFunction, native
from minirt.native.language.intrinsics import pause  # noqa: F401  (for a wrong program)
from minirt.native.language.lowering import emit_module, start_compiling
from minirt.native.language.structs import I32, U8, U32, Arena, Atomic, Function, Struct, Words
from minirt.native.loader import object_code

UNIT = CompilationUnit()
SAMPLES = (-(2**31) - 1, -7, -2, -1, 0, 1, 2, 3, 12, 2**31 + 5)
OFFSETS = (3, 5)


class Binary(Function):
    def __call__(self, a: int, b: int) -> int: ...


class Node(Struct):
    value: int
    next: "Node"
    hits: Atomic
    table: Words
    combine: Binary


class Mixed(Struct):
    flag: U8
    signed: I32
    other_flag: U8
    word: int
    real: float
    unsigned: U32


@UNIT.function
def arithmetic(a: int, b: int) -> int:
    return (a + b) * 3 - (a & b) + (a | 5) * -(b ^ 9) + (a >> 2) + (b << 3) + ~a + OFFSETS[1]


@UNIT.function
def rounded_down(a: int, b: int) -> int:
    return a // b * 1000 + a % b if b else min(a, 2) * max(a, -2)


@UNIT.function
def logic(a: int, b: int) -> int:
    flags = (a < b) + 2 * (-2 <= a < b <= 3) + 4 * (not a) + 8 * ((a >= 0) & (b != 1))
    return flags + 16 * (a and b) + 64 * (a > 2 or b or 7) + bool(b)


@UNIT.function
def truth(a: int, b: int) -> bool:
    return bool(a & 2) if b > 0 and not (a == 3 or b == 12) else a > b


@UNIT.function
def loops(a: int, b: int) -> int:
    total, last = 0, -1
    for last in range(a % 9):
        total += last
    for index in range(a % 7, b % 5 - 3, -2):
        if index == 2:
            continue
        total = total * 3 + index
        index += 100
    while (a := a >> 1) > 0:
        if a == 3:
            break
        total, last = last, total + 1
    else:
        total += 1000
    return total * 100 + last


@native
def _add_to(node: Node, amount: int) -> bool:
    node.hits.value += amount
    return amount > 1


@UNIT.function
def walk(node: Node) -> int:
    total = 0
    while node.address:
        if node.value and _add_to(node, node.value):
            node.table[node.value] += 10
            total += node.table[node.value]
        node = node.next
    return total


@pytest.mark.parametrize("function", [arithmetic, rounded_down, logic, truth, loops])
def test_operators_and_control_flow_mean_what_they_do_in_python(function):
    for a, b in itertools.product(SAMPLES, repeat=2):
        assert function(a, b) == function.source(a, b), (a, b)


def test_structs_are_read_and_written_where_python_finds_them():
    arena = Arena()
    nodes, table = Node(arena.allocate(4 * Node.SIZE)), arena.words([1, 2, 3, 4])
    for index in range(4):
        nodes[index].value, nodes[index].table = index, table
        nodes[index].next = nodes[index + 1] if index < 3 else Node(0)
    assert walk(nodes) == 13 + 14
    assert table.read(4) == (1, 2, 13, 14)
    assert [nodes[index].hits.value for index in range(4)] == [0, 1, 2, 3]


@UNIT.function
def change_fields(mixed: Mixed, amount: I32) -> I32:
    mixed.flag += 1
    mixed.signed -= amount
    mixed.unsigned += 1
    mixed.real *= 0.5
    return min(mixed.signed, mixed.other_flag, 7)


def test_narrow_fields_are_laid_out_and_extended_as_in_c():
    class InC(ctypes.Structure):
        _fields_ = tuple(
            (name, getattr(ctypes, f"c_{kind}"))
            for name, kind in zip(
                Mixed.FIELDS, ["uint8", "int32", "uint8", "int64", "double", "uint32"], strict=True
            )
        )

    c = InC(200, -5, 255, -1, 3.0, 2**32 - 2)
    mixed = Mixed(ctypes.addressof(c))
    assert ctypes.sizeof(c) == Mixed.SIZE
    assert change_fields(mixed, 4) == -9
    expected = [201, -9, 255, -1, 1.5, 2**32 - 1]
    assert [getattr(c, name) for name in Mixed.FIELDS] == expected
    assert [getattr(mixed, name) for name in Mixed.FIELDS] == expected
    with pytest.raises(OverflowError):
        mixed.flag = 256


@UNIT.function
def through_pointers(node: Node) -> int:
    first = node.combine(7, 2)
    node.combine = Binary.of(arithmetic)
    return first + node.combine(7, 2)


def test_a_function_pointer_is_called_and_checked():
    node = Node((arena := Arena()).allocate(Node.SIZE))
    node.combine = Binary.of(rounded_down)
    assert through_pointers(node) == rounded_down.source(7, 2) + arithmetic.source(7, 2)
    with pytest.raises(TypeError, match="a Binary has"):
        Binary.of(walk)
    del arena


def _adding(amount):
    def add(a: int) -> int:
        return a + amount

    return add


_ADD_1, _ADD_100 = native(_adding(1)), native(_adding(100))


@UNIT.function
def both_closures() -> int:
    return _ADD_1(0) + _ADD_100(0)


def test_closures_of_one_name_stay_apart():
    assert both_closures() == 101
    CompilationUnit().function(_adding(1))
    with pytest.raises(TypeError, match="Two native functions have the symbol"):
        CompilationUnit().function(_adding(2))


REFUSED = {
    "return 1 if node else 0": "a Node is not a number",
    "return _add_to(node.table, 1)": "a Words is not a Node",
    "return [a][0]": "native code has no List",
    "if a: x = 7\nreturn x": "x may be read before it is assigned",
    "for x in range(a): pass\nreturn x": "x may be read before it is assigned",
    "if a or (x := 1): pass\nreturn x": "x may be read before it is assigned",
    "if a: return 1": "may reach its end without returning",
    "return": "returns a value",
    "node.next = node.table": "a Words is not a Node",
    "node.table = 3": "a int is not a Words",
    "node.table[0] = node": "a Node is not a number",
    "node.next += 8": "a Node is not a number",
    "Mixed(a).flag = 256": "does not fit in 1 bytes",
    "return node.combine(a)": "takes 2 arguments, not 1",
    "return arithmetic(a)": "takes 2 arguments, not 1",
    "node.combine = Binary.of(walk)": "a Binary has",
    "node.combine = arithmetic.address": "a int is not a Binary",
    "return a(1)": "cannot call a",
    "return arithmetic(3 * 0.5, 1)": "float is not an integer",
    "return a + 2**64 + 5": "does not fit in a 64-bit int",
    "return a << 64": "a shift is not by 0 to 63 bits",
    "return (a, a) == (1, 1)": "no operators on tuples",
    "return not walk": "is not a value of native code",
    "return pause() == 0": "None is not a value of native code",
    "for _ in range(a, 0, 0): pass": "its step is not 0",
    "return int(a / 0.0)": "a division by zero",
    "return a // 0": "a division by zero",
    "a = node": "a holds a int, and cannot take a Node",
    "return node.valeu": "node has no field valeu",
    "assert node.table": "a Words is not a number",
}


@pytest.mark.parametrize("body", REFUSED)
def test_a_wrong_program_is_refused_with_its_line(body, tmp_path):
    file = tmp_path / "wrong.py"
    file.write_text("def wrong(a: int, node: Node) -> int:\n" + textwrap.indent(body, "    "))
    exec(compile(file.read_text(), file, "exec"), scope := dict(globals()))
    function = NativeFunction(scope["wrong"])
    function.is_exported = True
    with pytest.raises(TypeError, match=REFUSED[body]) as caught:
        emit_module([function], checked=False)
    assert caught.value.__notes__[0].endswith(f"{file}:{2 + body.count(chr(10))}")


SCRIPT = """
from minirt.native.language.functions import exported, native
from minirt.native.language.structs import Struct

Layout = type("Layout", (Struct,), {"__annotations__": dict.fromkeys(FIELDS, int), "ROW": ROW})

@native
def inlined(a: int) -> int:
    return a * 1 + CONSTANT + Layout.ROW[0]

@exported
def answer(a: int) -> int:
    assert a != 13
    return inlined(a) + Layout(0)[1].address
"""


def test_a_unit_is_compiled_again_only_if_something_in_it_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIRT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(object_code, "is_provided", lambda symbol: False)  # as in a new process

    def run(text=SCRIPT, assertions="0", **values):
        monkeypatch.setenv("MINIRT_ASSERTIONS", assertions)
        (file := tmp_path / "script.py").write_text(text)
        script = runpy.run_path(str(file), {"CONSTANT": 0, "FIELDS": "a", "ROW": (0,)} | values)
        return script["answer"](1), len(list(tmp_path.glob("*.minirt")))

    assert run() == run(UNUSED=1) == (9, 1)
    assert run(CONSTANT=100) == (109, 2)
    assert run(FIELDS="ab") == (17, 3)
    assert run(SCRIPT.replace("a * 1", "a * 2")) == (10, 4)
    assert run(assertions="1") == (9, 5)
    assert run(ROW=(20,)) == (29, 6)


def test_a_false_assertion_ends_the_process_if_assertions_are_on(tmp_path):
    (file := tmp_path / "script.py").write_text(
        f"CONSTANT, FIELDS, ROW = 0, 'a', [0]{SCRIPT}answer(13)"
    )
    done = run_python(file, env=os.environ | {"MINIRT_ASSERTIONS": "1"})
    assert done.returncode == -signal.SIGABRT
    assert "`assert a != 13` failed, at script.py:13" in done.stderr


FORK = """
import os, threading
from minirt.native.loader import object_code

run, began_at_fork = object_code.BackgroundEmission._run, threading.Event()
object_code.BackgroundEmission._run = lambda self: (began_at_fork.wait(), run(self))
os.register_at_fork(before=began_at_fork.set)
answer.unit.start()
if os.fork() == 0:
    answer.unit._start = None  # the child has the parent's code, and compiles none
    os._exit(answer(1))
print(os.waitstatus_to_exitcode(os.wait()[1]), answer(1))
"""


def test_a_fork_waits_for_a_compilation_in_the_background(tmp_path):
    (file := tmp_path / "script.py").write_text(
        f"CONSTANT, FIELDS, ROW = 0, 'a', [0]{SCRIPT}{FORK}"
    )
    done = run_python(file, env=os.environ | {"MINIRT_CACHE_DIR": str(tmp_path)})
    assert done.stdout == "9 9\n", done.stderr


def test_owned_code_is_unloaded_with_its_owner():
    function = NativeFunction(_adding(5), CompilationUnit(), variant="owned")
    with object_code.compiler_lock:
        loaded = object_code.load_owned(start_compiling([function], checked=False).take())
    assert (
        ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(loaded.addresses[function.symbol])(1) == 6
    )
    library = weakref.ref(loaded.resources[0])
    del loaded
    assert library() is None
