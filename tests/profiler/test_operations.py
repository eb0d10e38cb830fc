"""Rows by operation: their lines, calls, bytes and times."""

import collections
import json
import linecache
import re

import numpy as np
import pytest
from support import run_python

import minirt as mrt
import minirt.numpy as mnp
from minirt import P
from minirt.profiler.operations import AROUND


def text_of(row):
    file, _, line = row.location.rpartition(":")
    return linecache.getline(file, int(line or 0)).strip()


def relax(x):
    def step(_, x):
        total = (x * x).sum(axis=0)
        return mnp.sin(x) + total * 1e-9

    return mnp.sort(mrt.fori_loop(0, 7, step, x), axis=1)


def test_a_traced_programs_rows_name_its_lines_and_add_up(tmp_path):
    x = mrt.device_put(np.ones((3000, 200)), mrt.NamedSharding(mrt.make_mesh(3, "x"), P("x")))
    f = mrt.jit(relax)
    f(x).block_until_ready()
    for launches in (2, 1):  # A later profile starts from nothing.
        with mrt.profile(tmp_path / "t.json") as profile:
            for _ in range(launches):
                f(x)
        rows = profile.operations()
        [exchange] = [row for row in rows if row.bytes_sent]
        assert (exchange.name, text_of(exchange)) == ("all_reduce", "total = (x * x).sum(axis=0)")
        assert (exchange.calls, exchange.bytes_sent) == (7 * launches, 7 * launches * 3 * 200 * 8)
    calls = {
        text_of(row)[:14]: row.calls for row in rows if "sine" in row.name or "sort" in row.name
    }
    assert calls == {"return mnp.sin": 7, "return mnp.sor": 1}
    assert [row.seconds for row in rows] == sorted((row.seconds for row in rows), reverse=True)
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]

    def mean_seconds(category):
        return sum(event["dur"] for event in events if event.get("cat") == category) / 3e6

    within = sum(row.seconds for row in rows if row.name != AROUND)
    assert within == pytest.approx(mean_seconds("operation"), rel=1e-3)
    assert sum(row.seconds for row in rows) == pytest.approx(mean_seconds("launch"), rel=1e-3)
    assert "test_operations.py:" in str(rows)


def test_equal_programs_keep_their_own_lines(tmp_path):
    first = mrt.jit(lambda x: mnp.tanh(x))
    second = mrt.jit(lambda x: mnp.tanh(x))
    with mrt.profile(tmp_path / "t.json") as profile:
        first(np.ones(9)), second(np.ones(9))
    rows = [row for row in profile.operations() if row.name != AROUND]
    assert sorted(text_of(row).split()[0] for row in rows) == ["first", "second"]


def test_eager_launches_and_reshards_name_the_line_that_made_them(tmp_path):
    mesh = mrt.make_mesh(2, "x")
    x = mrt.device_put(np.ones((300, 200)), mrt.NamedSharding(mesh, P("x")))
    with mrt.profile(tmp_path / "t.json") as profile:
        first = x.sum(axis=0)
        first.block_until_ready()
        for _ in range(2):
            second = x.sum(axis=0).block_until_ready()
        moved = mrt.device_put(x, mrt.NamedSharding(mesh, P(None, "x")))
    assert all(row.location for row in profile.operations())
    sending = [row for row in profile.operations() if row.bytes_sent]
    assert {text_of(row).split()[0]: (row.calls, row.bytes_sent) for row in sending} == {
        "first": (1, 2 * first.nbytes),
        "second": (2, 4 * second.nbytes),
        "moved": (1, moved.nbytes // 2),
    }


def test_a_kernel_is_one_row(tmp_path):
    total = mrt.shard_map(lambda: mrt.psum(1.0), mesh=mrt.make_mesh(2, "x"), out_specs=P())
    with mrt.profile(tmp_path / "t.json") as profile:
        total(), total()
    [row] = profile.operations()
    assert (text_of(row)[:7], row.calls, row.bytes_sent) == ("total =", 2, 2 * 2 * 8)


def test_rows_count_the_launches_whose_events_were_dropped(tmp_path):
    mesh = mrt.make_mesh(2, "x")
    total = mrt.shard_map(lambda: mrt.psum(1.0), mesh=mesh, out_specs=P())
    x = mrt.device_put(np.ones((8, 6)), mrt.NamedSharding(mesh, P("x")))
    f = mrt.jit(lambda x: x + 1)
    with mrt.profile(tmp_path / "t.json", max_events=40) as profile:
        for _ in range(100):
            total(), f(x), mrt.device_put(x, mrt.NamedSharding(mesh, P(None, "x")))
    found = collections.defaultdict(lambda: np.zeros(2, int))
    for row in profile.operations():
        found[row.name] += row.calls, row.bytes_sent
    assert {name: figures.tolist() for name, figures in found.items()} == {
        "<lambda>": [100, 100 * 2 * 8],
        "reshard": [100, 100 * x.nbytes // 2],
        "add": [100, 0],
        AROUND: [100, 0],
    }


def test_what_a_reshard_takes_from_a_busy_device_is_not_charged_to_its_operation(tmp_path):
    mesh = mrt.make_mesh(4, "x")
    x = mrt.device_put(np.ones((1000, 1000)), mrt.NamedSharding(mesh, P("x")))
    f = mrt.jit(lambda x: mnp.sin(x))
    f(x)
    with mrt.profile(tmp_path / "t.json") as profile:
        for _ in range(20):
            mrt.device_put(x, mrt.NamedSharding(mesh, P(None, "x"))), f(x)
    sending = {row.name: row.bytes_sent for row in profile.operations() if row.bytes_sent}
    assert sending == {"reshard": 20 * x.nbytes * 3 // 4}


def test_large_work_that_goes_straight_to_numpy_has_a_row():
    with mrt.Client(1) as client:
        a = mnp.asarray(np.eye(200) + 1, device=client.devices()[0]).copy()
        small = a[:9, :9].copy()
        for _ in range(2):  # The second time, each function has its shortcut.
            with mrt.profile() as profile:
                mnp.linalg.inv(a), a @ a, mnp.sort(a), a.dot(a)
                mnp.linalg.inv(small), small @ small, a.T, a[3], mnp.transpose(a)
            rows = {(row.name, row.calls, text_of(row)[-8:]) for row in profile.host_operations()}
            assert rows == {(name, 1, "a.dot(a)") for name in ("inv", "matmul", "sort", "dot")}


def test_work_that_no_longer_waits_for_a_tape_has_a_row():
    def shift(x):
        for _ in range(40):
            x[1:] = np.float64(1)
            float(x[1]), float((x + x)[0])

    with mrt.Client(1) as client:
        x = mnp.zeros(20_000, device=client.devices()[0])
        shift(x)
        with mrt.profile() as profile:
            shift(x)
    assert {row.name: row.calls for row in profile.host_operations()} == {"assign": 40, "add": 40}


JAX_SCRIPT = """import jax, minirt, minirt.jax
minirt.jax.install(2)
def f(x):
    y = jax.numpy.tanh(x).sum(axis=0)
    return jax.numpy.sort(y)
mesh = jax.sharding.Mesh(jax.devices(), "x")
for place in (jax.devices()[0], jax.NamedSharding(mesh, jax.P("x"))):
    x = jax.device_put(jax.numpy.ones((64, 64)), place)
    with minirt.profile("t.json") as profile:
        jax.jit(f)(x)
    for name in ("tanh", "sort"):
        print(*{row.location[-4:] for row in profile.operations() if name in row.name})
"""


def test_a_jax_programs_rows_name_its_lines(tmp_path):
    (tmp_path / "model.py").write_text(JAX_SCRIPT)
    done = run_python("model.py", cwd=tmp_path)
    assert done.stdout.split() == ["py:4", "py:5"] * 2, done.stderr


SCRIPT = """import sys, numpy as np
u = np.ones((700, 700))
for step in range(300):
    u[1:] = np.sqrt(u[:-1] + step)
    if step % 100 == 0:
        np.linalg.inv(u[:99, :99] + np.eye(99))
print(u[0, 0])
sys.exit(3)
"""


def test_the_runner_prints_fused_lines_and_what_ran_in_numpy(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = run_python("-m", "minirt", "--profile", "script.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (3, "1.0\n"), done.stderr
    on_devices, in_numpy = done.stderr.split("In NumPy")
    assert re.search(r"sqrt.* script.py:4", on_devices)
    assert re.search(r" 3 +0 +inv +script.py:6", in_numpy)
