"""Turn numba's report into a message that starts with the cause and the user's line."""

import linecache
import os
import re
import traceback
from collections.abc import Iterator
from importlib import resources

from numba.core.typing.npydecl import NumpyRulesInplaceArrayOperator

from minirt.compile.kernels.arguments import READ_ONLY_ADVICE
from minirt.compile.kernels.passes.read_only import READ_ONLY_WRITE

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_PLACE = re.compile(r'File "(.+)", line (\d+):|(?: at|Raised from) (\S.*) \((\d+)\)$', re.MULTILINE)
_PREAMBLE = re.compile(r"(Failed in \w+ mode pipeline.*|- Resolution failure.*|\s*)$")
_END_OF_CAUSE = re.compile(r'\s*(File "|During: |$)')
_CALL = re.compile(r">>> (.*)")
_OBJECTION = re.compile(r"raised a specific error:\s+\w+: (?!Failed in|No implementation)(.*)")
_COMPILER_FOLDERS = tuple(str(resources.files(name)) + os.sep for name in ("numba", "minirt"))

_ADVICE = {
    r"(modify|write to a) readonly|that is read-only|>>> setitem\(readonly": READ_ONLY_ADVICE,
    r"Untyped global name": "A kernel can capture numbers, arrays, functions, and containers of "
    "those. Pass other values as arguments.",
    r"attribute 'at' of type": "A kernel assigns to a copy: `y = x.copy()`, then `y[i] = value`.",
    r"attribute '\w+' of type dict\[": 'A kernel\'s dict is a dict: write `p["w"]` for `p.w`, '
    "or pass a dataclass.",
    r"transforms/control_flow\.py": "fori_loop, while_loop, scan and cond are for traces. A kernel "
    "uses Python's own for, while and if.",
    r"Cannot unify|Can't unify": "Give each variable, and each result, one type on every path.",
}
_LAST_RESORT = "Kernels are numba's subset of Python. NUMBA_FULL_TRACEBACKS=1 shows its report."


def explain(error: Exception, kernel: str) -> str:
    text, frames = _COLOURS.sub("", str(error)), list(traceback.walk_tb(error.__traceback__))
    owners = [frame.f_locals.get("self") for frame, _ in frames]
    if isinstance(error, AttributeError) and isinstance(owners[-1], NumpyRulesInplaceArrayOperator):
        # This is how numba refuses `a += b`.
        target = frames[-1][0].f_locals["args"][0]
        text = "numba cannot do this in-place operation" if target.mutable else READ_ONLY_WRITE
    places = [(a or c, int(b or d)) for a, b, c, d in _PLACE.findall(text)]
    for holder in (error, *reversed(owners), *(frame.f_locals.get("inst") for frame, _ in frames)):
        loc = getattr(holder, "__dict__", {}).get("loc")  # numba's structs raise KeyError
        if not places and loc and loc.line:
            places = [(loc.filename, loc.line)]
    advice = next(
        (advice for pattern, advice in _ADVICE.items() if re.search(pattern, text)), _LAST_RESORT
    )
    cause = _cause(text) or type(error).__name__
    return "\n".join([f"Kernel {kernel} cannot be compiled: {cause}", *_lines(places), advice])


def _cause(text: str) -> str:
    lines = text.splitlines()
    while lines and _PREAMBLE.match(lines[0]):
        del lines[0]
    if lines and lines[0].startswith("No implementation") and (call := _CALL.search(text)):
        objections = list(dict.fromkeys(_OBJECTION.findall(text)))
        if call[1].startswith("_") and objections:  # one of numba's internals
            return objections[0]
        return "; ".join([f"numba has no {call[1]}", *objections[:2]])
    end = next((at for at, line in enumerate(lines) if _END_OF_CAUSE.match(line)), len(lines))
    return " ".join(" ".join(lines[:end]).split())[:600]


def _lines(places: list[tuple[str, int]]) -> Iterator[str]:
    """The user's lines, from the fault out to the kernel."""
    # numba shortens some paths. Those of notebook cells are not files.
    known = [
        (os.path.abspath(file) if os.path.exists(file) else file, line) for file, line in places
    ]
    for file, line in dict.fromkeys(known):
        if not file.startswith(_COMPILER_FOLDERS) and file != "unknown location":
            yield f'  File "{file}", line {line}'
            if source := linecache.getline(file, line).strip():
                yield f"    {source}"
