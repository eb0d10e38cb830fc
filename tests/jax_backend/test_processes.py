"""What needs a process of its own: starting, exiting, Ctrl-C, the disk cache and MPI."""

import os
import re

import numpy as np
from support import COUNT_COMPILATIONS, ROOT, run_job, run_python, run_script

PLAIN = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
PLAIN["PYTHONPATH"] = str(ROOT)


def _output(source, prelude="", **environment):
    done = run_script(source, prelude, env=PLAIN | environment)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def test_an_ordinary_jax_program_is_left_alone():
    source = """
        import sys, jax
        print(jax.devices()[0].client.platform_version, "jax_plugins.minirt" in sys.modules)
        assert "minirt" not in sys.modules
    """
    assert _output(source) == "cpu True"


def test_the_variable_selects_minirt_and_a_second_run_compiles_nothing():
    source = """
        import jax, numpy as np
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "x"), jax.P("x"))
        kept = jax.device_put(np.arange(6.0), rows)
        assert jax.config.jax_platforms == "minirt"
        view = np.asarray(kept.sum())  # these live on into the interpreter's exit
        print("minirt" in jax.devices()[0].client.platform_version, jax.device_count(), view)
        jax.jit(lambda x: jax.debug.callback(lambda v: print(len(emitted), "compiled,", v), x))(1)
    """
    flags = "--xla_force_host_platform_device_count=3"
    flags += " --xla_disable_hlo_passes=algsimp --xla_disable_all_hlo_passes"  # these are ignored
    settings = {"JAX_PLATFORMS": "minirt", "XLA_FLAGS": flags}
    _output(source, COUNT_COMPILATIONS, **settings)
    assert _output(source, COUNT_COMPILATIONS, **settings) == "True 3 15.0\n0 compiled, 1"


def test_an_old_version_and_a_late_install_are_explained():
    source = """
        import importlib.metadata, jax, pytest, unittest.mock
        with unittest.mock.patch.object(importlib.metadata, "version", lambda _: "0.9.0"):
            with pytest.raises(ImportError, match=r"0.10.2 or later.*has jax 0.9.0.*pip install"):
                import minirt.jax
        import minirt.jax
        jax.devices()
        with pytest.raises(RuntimeError, match="before making an array"):
            minirt.jax.install(2)
    """
    _output(source)


def test_a_newer_version_runs_only_if_it_passes_the_self_check(tmp_path):
    source = """
        import importlib.metadata, os, sys
        version = importlib.metadata.version
        importlib.metadata.version = lambda name: os.environ.get(name) or version(name)
        import jax
        try:
            print(jax.numpy.arange(4).sum())
        except RuntimeError as error:
            print(error)
    """
    settings = {"JAX_PLATFORMS": "minirt", "jaxlib": "9.0.0"}
    assert _output(source, jax="9.0.0", **settings) == "6"
    changed = "import jax.extend.xla as x; x.register_hlo_module_transformation = lambda *a, **k: 0"
    (tmp_path / "sitecustomize.py").write_text(changed)
    refusal = _output(source, jax="9.0.1", PYTHONPATH=f"{ROOT}{os.pathsep}{tmp_path}", **settings)
    assert re.search(r"(?s)not work with jax 9.0.1.*sharded_programs.*did not hand over", refusal)
    crash = (
        r"os.write(2, b'Check failed: slot\n' + b'    @  0x7f12  (unknown)\n' * 30), os._exit(6)"
    )
    changed = f"import os, sys; 'minirt_self_check' in sys._xoptions and ({crash})"
    (tmp_path / "sitecustomize.py").write_text(changed)
    refusal = _output(source, jax="9.0.2", PYTHONPATH=f"{ROOT}{os.pathsep}{tmp_path}", **settings)
    assert refusal.count("Check failed: slot\nExit status: 6") == 1


def test_ctrl_c_and_exit_end_an_endless_loop():
    source = """
        import os, signal, threading, jax, minirt.jax, pytest
        from minirt.devices.execution import stopping
        stopping.GRACE_SECONDS, stopping._GRACE_PER_LONGEST_RUN = 0.05, 0
        client = minirt.jax.install(client=minirt.Client(1, memory_limit=10**6))
        endless = jax.jit(lambda x: jax.lax.while_loop(lambda v: v > 0, lambda v: v * 1.5, x))
        x = endless(1.0)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
            x.block_until_ready()
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"CANCELLED.*Ctrl-C"):
            x.block_until_ready()
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"RESOURCE_EXHAUSTED.*memory_limit"):
            jax.jit(lambda: jax.numpy.arange(10**6))().block_until_ready()
        print(endless(-1.0))
        endless(1.0)
    """
    assert _output(source) == "-1.0"


def test_ctrl_c_inside_the_plugin_is_the_scripts_own_exception():
    source = """
        import os, signal, sys, threading, jax, minirt.jax, numpy as np, pytest
        from support import wait_until
        from minirt.devices.execution import stopping
        stopping.GRACE_SECONDS, stopping._GRACE_PER_LONGEST_RUN = 0.05, 0
        minirt.jax.install(1)
        def endless(x):
            return jax.lax.while_loop(lambda v: v > 0, lambda v: v * 1.5, x)
        def calling_back(x):
            jax.debug.callback(lambda: None)
            return endless(x)
        def interrupt(main=threading.get_ident()):
            wait_until(lambda: "minirt" in sys._current_frames()[main].f_globals["__name__"])
            os.kill(os.getpid(), signal.SIGINT)
        for f in map(jax.jit, (endless, calling_back)):
            assert np.asarray(f(-1.0)) == -1
            with pytest.raises(KeyboardInterrupt):
                threading.Thread(target=interrupt).start()
                np.asarray(f(1.0))
            assert sys.gettrace() is None and f(-2.0) == -2
    """
    _output(source, PYTHONPATH=os.pathsep.join(map(str, (ROOT, ROOT / "tests"))))


def test_any_handler_may_raise_inside_any_slot():
    source = """
        import signal, jax, minirt.jax, numpy as np, pytest
        minirt.jax.install(2)
        class Alarm(BaseException): pass
        def ring(_, frame):
            if armed and frame.f_globals["__name__"].startswith("minirt"):
                armed.clear()
                raise Alarm
        armed, rung = [], 0
        signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
        first, second = jax.devices()
        x = jax.device_put(np.arange(4.0), first)
        while rung < 300:
            try:
                armed.append(True)
                assert first.id == 0 and second.client.platform == "cpu"
                assert first.default_memory().kind == "device" and first.memory_stats()
                assert np.asarray(jax.device_put(x, second))[3] == 3
                assert armed.pop()  # or an alarm was lost
            except Alarm:
                rung += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        x = jax.jit(lambda x: jax.lax.while_loop(lambda v: v > 0, lambda v: v * 1.5, x))(1.0)
        with pytest.raises(Alarm):
            armed.append(True)
            signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
            np.asarray(x)
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert not x.is_ready()
    """
    _output(source)


def test_a_handler_that_lets_the_script_go_on_cancels_nothing():
    source = """
        import os, signal, time, jax, minirt.jax
        from minirt.devices.execution import stopping
        stopping.GRACE_SECONDS = 0
        signal.signal(signal.SIGINT, lambda *_: print("noted"))
        minirt.jax.install(1)
        def long_step(x):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.3)  # longer than a launch is spared after an interrupt
            return x
        print(jax.jit(lambda x: jax.pure_callback(long_step, x, x))(3))
    """
    assert _output(source) == "noted\n3"


def test_a_handler_ends_the_wait_for_a_stream_and_the_exit_outlasts_a_compilation():
    source = """
        import atexit, signal, threading, jax, minirt.jax, pytest
        from minirt.jax import compiler
        from minirt.pjrt import streams
        minirt.jax.install(1)
        streams._SIDE_STREAMS, inside, go = [-3], threading.Event(), threading.Event()
        hold = jax.jit(lambda v: jax.pure_callback(lambda u: inside.set() or go.wait() and u, v, v))
        go.set(), hold(1.0), go.clear(), inside.clear()
        threading.Thread(target=hold, args=[1.0], daemon=True).start()
        inside.wait()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            hold(2.0)
        go.set()

        def interrupted(*arguments, compile=compiler.compile_function):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            exiting.wait()
            threading.Event().wait(0.3)  # a long compilation
            print("compiling")
            return compile(*arguments)
        compiler.compile_function, exiting = interrupted, threading.Event()
        atexit.register(exiting.set)
        with pytest.raises(KeyboardInterrupt):
            jax.jit(lambda v: v + 1)(1.0)
    """
    assert _output(source) == "compiling"


def test_the_example_reaches_xlas_loss():
    done = run_python(ROOT / "examples/jax_training.py", "--steps", 30, env=PLAIN)
    assert done.returncode == 0, done.stderr
    ours, theirs = (float(loss) for loss in re.findall(r"to ([\d.]+),", done.stdout))
    assert abs(ours - theirs) < 1e-3 and ours < 0.5


def test_the_transformer_example_predicts_each_strategy(tmp_path):
    options = "--up-to", 16, "--layers", 1, "--length", 2, "--plot", tmp_path / "times.png"
    done = run_python(ROOT / "examples/transformer_scaling.py", *options, env=PLAIN)
    assert done.returncode == 0 and "It agrees" in done.stdout, done.stderr
    table = np.loadtxt(done.stdout.splitlines()[2:-1])
    ethernet, infiniband = table[:, 1::2], table[:, 2::2]
    assert table[:, 0].tolist() == [2, 4, 8, 16]
    assert (ethernet == infiniband)[:3].all()  # on one node
    assert (ethernet > infiniband)[3].all() and (tmp_path / "times.png").exists()


def test_one_script_spans_processes():
    source = """
import jax, minirt.jax, numpy as np
from jax.experimental import multihost_utils
minirt.jax.install(client=minirt.distributed.initialize(num_local_devices=2))
assert (jax.process_count(), jax.device_count(), jax.local_device_count()) == (2, 4, 2)
host = np.arange(32.0).reshape(8, 4)
x = jax.device_put(host, jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x")))
y = jax.jit(lambda v: jax.numpy.roll(v, 3, 0) - v.mean(0), donate_argnums=0)(x)
whole = multihost_utils.process_allgather(y, tiled=True)
assert np.array_equal(whole, np.roll(host, 3, 0) - host.mean(0))
def block(v):
    return jax.pure_callback(lambda w: jax.numpy.negative(w), v, v)
mapped = jax.shard_map(block, mesh=y.sharding.mesh, out_specs=jax.P("x"), check_vma=False,
    in_specs=jax.P("x"))
assert np.array_equal(multihost_utils.process_allgather(jax.jit(mapped)(y), tiled=True), -whole)
print(jax.process_index() + jax.numpy.arange(3).sum())
"""
    done = run_job(2, "-c", source)
    assert (done.returncode, sorted(done.stdout.replace("\n", ""))) == (0, ["3", "4"]), done.stderr


def test_donated_memory_is_reused_across_processes():
    source = """
import jax, minirt.jax, numpy as np
client = minirt.distributed.initialize(num_local_devices=1)
minirt.jax.install(client=client)
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
x = jax.jit(lambda: jax.numpy.ones(20_000, "float32"), out_shardings=rows)()
client.synchronize()
y = jax.jit(lambda v: v + 1, donate_argnums=0)(x)
assert np.asarray(y.addressable_data(0))[0] == 2
assert client.local_devices()[0].memory_stats()["peak_bytes_in_use"] < 80_000
"""
    done = run_job(2, "-c", source)
    assert done.returncode == 0, done.stderr
