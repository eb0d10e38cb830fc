"""What `import minirt` gives, and what it leaves for later."""

import importlib.util
import inspect
import json
import os
import pickle
import re
from functools import cached_property
from pathlib import Path

import pytest
from support import run_script

import minirt as mrt

LATER = ["jax", "minirt.tracing", "minirt.compile.ir", "minirt.numpy", "minirt.compile.llvm"]


@pytest.mark.parametrize("protocol", [0, pickle.HIGHEST_PROTOCOL])
def test_every_name_resolves_and_pickles_by_name(protocol):
    assert set(mrt.__all__) <= set(dir(mrt))
    for value in filter(callable, (getattr(mrt, name) for name in mrt.__all__)):
        assert value.__module__ == "minirt"
        assert pickle.loads(pickle.dumps(value, protocol)) is value


def test_importing_leaves_the_tracer_and_jax_which_do_not_change_the_runtimes_key():
    source = """
        import json, sys, minirt
        from minirt.native.language.cache_key import cache_key
        from minirt.native.language.functions import CORE

        modules, key = list(sys.modules), cache_key(CORE.functions, False)
        from minirt import *
        import minirt.numpy, minirt.random, minirt.pjrt.plugin, minirt.distributed.client
        print(json.dumps([modules, key, cache_key(CORE.functions, False)]))
    """
    runs = [run_script(source, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"]
    (modules, *keys), (_, *other_keys) = (json.loads(done.stdout) for done in runs)
    assert all(map(importlib.util.find_spec, LATER))
    assert not set(LATER) & set(modules)
    assert keys[0] and set(keys + other_keys) == {keys[0]}


@pytest.mark.parametrize("module", ["minirt", "minirt.random", "minirt.distributed", "minirt.jax"])
def test_functions_and_classes_document_themselves_in_the_users_types(module):
    module = pytest.importorskip(module)
    for name in module.__all__:
        if not callable(value := getattr(module, name)):
            continue
        # A dataclass that has no docstring is given its signature for one.
        assert value.__doc__ and not value.__doc__.startswith(f"{name}("), name
        members = inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else []
        for label, function in [(name, value), *members]:
            is_ours = inspect.isfunction(function) and function.__module__.startswith("minirt")
            if is_ours and not label.startswith("_"):
                signature = inspect.signature(function)
                assert "Tracer" not in str(signature), label
                assert signature.return_annotation is not signature.empty, label


def test_each_attribute_of_a_public_class_has_a_docstring():
    """An attribute is public if the manual names it, and so is each of a buffer or a device."""
    pages = Path(__file__).parents[1].glob("docs/[gr]*/*.md")
    code = re.findall(r"`([^`\n]+)`", "".join(page.read_text() for page in pages))
    named = set(re.findall(r"\w+", " ".join(code)))
    members = {
        f"{kind.__name__}.{name}": member
        for kind in filter(inspect.isclass, (getattr(mrt, name) for name in mrt.__all__))
        for name, member in inspect.getmembers(kind)
        if isinstance(member, property | cached_property) or inspect.isfunction(member)
        if name in named or (kind in (mrt.Buffer, mrt.Device) and isinstance(member, property))
        if not name.startswith("_")
    }
    assert {"Buffer.dtype", "Device.local_hardware_id", "Client.compile"} <= members.keys()
    assert [name for name, member in members.items() if not inspect.getdoc(member)] == []


def test_importing_leaves_what_only_compiling_needs():
    source = "import sys, minirt.numpy; print(*sys.modules)"
    modules = run_script(source).stdout.split()
    assert "minirt.tracing" in modules
    assert not {"numba", "minirt.compile.llvm.emitter"} & set(modules)


def test_array_programs_do_not_import_numba():
    source = """
        import sys, minirt, minirt.random, minirt.numpy as mnp

        x = mnp.arange(10.0**6)
        print(float(minirt.jit(lambda x: (x - x + 1).sum())(x)), "numba" in sys.modules)
    """
    assert run_script(source).stdout.split() == ["1000000.0", "False"]


def test_numba_knows_the_collectives_before_any_kernel_is_made():
    source = """
        import minirt, numba

        @numba.njit("float64(float64)")
        def total(x):
            return minirt.psum(x)

        print(minirt.kernel(lambda x: total(x))(2.0))
    """
    assert float(run_script(source).stdout) == 2.0


def test_another_numba_is_refused_before_its_private_parts_are_used():
    source = """
        import numba

        numba.__version__ = "0.99.0"
        del numba.core.compiler_lock.global_compiler_lock._lock
        import minirt

        try:
            minirt.kernel(lambda: 1)
        except ImportError as error:
            print(error)
    """
    assert "numba 0.99.0 is installed. Run: pip install" in run_script(source).stdout
