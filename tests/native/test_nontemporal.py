"""No run can be relied on to show a missing store fence, so this reads the instructions."""

import platform
import re

import llvmlite.binding as llvm
import pytest

from minirt.native import strided_native
from minirt.native.language.lowering import emit_module


@pytest.mark.parametrize(
    ("machine", "store", "fence"),
    [("x86_64", "movnt", "sfence"), ("aarch64", "stnp", r"dmb\s+ish$")],
)
def test_a_long_copy_ends_with_a_store_fence(machine, store, fence, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    code = emit_module([strided_native._copy_nontemporal], checked=False).code
    code.triple, code.data_layout = f"{machine}-linux-gnu", ""
    target = llvm.Target.from_triple(code.triple).create_target_machine()
    assembly = target.emit_assembly(llvm.parse_assembly(str(code)))
    assert re.search(f"{store}.*{fence}", assembly, re.DOTALL | re.MULTILINE)
