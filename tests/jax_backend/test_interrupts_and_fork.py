"""Ctrl-C keeps a JAX loop's state, and a forked child never waits for the parent's devices."""

import os

from support import ROOT, run_script

PLAIN = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}


def _passes(source):
    done = run_script(source, env=PLAIN | {"PYTHONPATH": str(ROOT)})
    assert (done.returncode, done.stderr) == (0, "")


def test_donated_state_survives_ctrl_c():
    _passes("""
        import random, signal, time, jax, minirt.jax, numpy as np, pytest
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        minirt.jax.install(1)
        def quick(x, y):
            return x + 1, y + 1
        def calling_back(x, y):  # such a call is synchronous
            jax.debug.callback(lambda: time.sleep(0.3))
            return x + 1, y + 1
        for function, trials in (quick, 100), (calling_back, 2):
            step = jax.jit(function, donate_argnums=(0, 1))
            x, y = step(*step(np.zeros(4), np.zeros(4)))
            for _ in range(trials):
                with pytest.raises(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_REAL, 1e-4 + 2e-3 * random.random())
                    while True:
                        x, y = step(x, y)
                assert len({*np.asarray(x), *np.asarray(y)}) == 1
    """)


def test_a_forked_child_gets_an_error_for_a_pending_result():
    _passes("""
        import os, signal, warnings, jax, minirt.jax, numpy as np, pytest
        warnings.simplefilter("ignore")
        minirt.jax.install(1)
        endless = jax.jit(lambda x: jax.lax.while_loop(lambda v: v > 0, lambda v: v * 1.5, x))
        ready = endless(-1.0).block_until_ready()
        untouched, asked_about = endless(1.0), endless(1.0)
        assert not asked_about.is_ready()
        asked_about.copy_to_host_async()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            for result in (untouched, asked_about):
                for read in (jax.block_until_ready, np.asarray):
                    with pytest.raises(jax.errors.JaxRuntimeError, match="forked"):
                        read(result)
            os._exit(int(float(ready) != -1))
        os._exit(os.waitpid(child, 0)[1] != 0)
    """)
