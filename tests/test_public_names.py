"""What `import minirt` gives, and what it leaves for later."""

import importlib.util
import json
import os
import pickle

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
