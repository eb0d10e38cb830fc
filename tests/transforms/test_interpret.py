import dataclasses
import traceback
import types

import numpy as np
import pytest
from failures import interpreter as steps
from numba import njit
from support import run_script

import minirt as mrt
from minirt import P


def interpreted(kernel, shape=(3,), names=("x",), in_specs=P("x"), out_specs=P("x"), **options):
    mesh = mrt.make_mesh(shape, names)
    return mrt.shard_map(
        kernel, mesh=mesh, in_specs=in_specs, out_specs=out_specs, interpret=True, **options
    )


@pytest.mark.parametrize("shape", [(2, 2), (3, 4)])
@pytest.mark.parametrize("length", [steps.SMALL, steps.LARGE])
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_every_collective_gives_the_numpy_answer(shape, length):
    def kernel(program, carry):
        with np.errstate(over="ignore"):
            return steps.interpret(program, carry)

    script = [
        steps.step(operation, length, group=operation % 3, a=1)
        for operation in range(len(steps.COLLECTIVES))
    ]
    size, spec = shape[0] * shape[1], P(steps.AXES)
    found = interpreted(kernel, shape, steps.AXES, spec, spec)(
        steps.program_for(size, script), np.zeros(size, np.int64)
    )
    np.testing.assert_array_equal(found, steps.answer(shape, script))


def test_the_kernel_is_plain_python(capsys):
    seen = {}

    def kernel(x, scale):
        seen[mrt.axis_index("x")] = x
        print(f"{scale:.1f}!", end="")
        return {"total": mrt.psum(sum(sorted(x.tolist())), "x") * scale}

    found = interpreted(kernel, in_specs=(P("x"), P()), out_specs=P())(np.arange(7), 0.5)
    assert float(found["total"]) == 10.5
    assert capsys.readouterr().out == "0.5!" * 3
    assert [seen[index].tolist() for index in range(3)] == [[0, 1, 2], [3, 4], [5, 6]]


@njit
def _mean(x):
    return mrt.psum(x.sum(), "x") / mrt.psum(len(x), "x")


def test_njit_helpers_reach_the_collectives():
    x = np.arange(10.0)
    np.testing.assert_array_equal(interpreted(lambda x: x - _mean(x))(x), x - x.mean())


def test_an_exception_has_its_whole_traceback():
    def helper(x):
        return x[100]

    def kernel(x):
        if mrt.axis_index("x") == 1:
            helper(x)
        return mrt.psum(x, "x")

    with pytest.raises(IndexError, match="index 100") as caught:
        interpreted(kernel)(np.arange(6))
    assert [frame.name for frame in traceback.extract_tb(caught.tb)][-2:] == ["kernel", "helper"]
    assert caught.value.__notes__ == ["Raised on device 1 by kernel kernel."]


@pytest.mark.parametrize("size", [3, 12])
def test_a_return_before_the_first_use_of_an_axis_is_no_hang(size):
    def kernel(x):
        if x[0] > 0:
            mrt.barrier("x")

    with pytest.raises(mrt.DeadlockError, match="Device 0 returned"):
        interpreted(kernel, (size,))(np.arange(size))


def test_an_exception_that_cannot_be_changed_is_the_cause():
    @dataclasses.dataclass(frozen=True)
    class FrozenError(Exception):
        code: int

    def kernel(x):
        raise FrozenError(7)

    with pytest.raises(RuntimeError, match="raised FrozenError") as caught:
        interpreted(kernel)(np.arange(3))
    assert caught.value.__cause__.code == 7


def test_the_usual_checks_hold():
    with pytest.raises(ValueError, match="differs along mesh axis 'x'"):
        np.asarray(interpreted(lambda x: x.sum(), out_specs=P())(np.arange(6)))
    with pytest.raises(ValueError, match="read-only"):
        interpreted(lambda x: x.fill(0))(np.arange(6))
    with pytest.raises(ValueError, match="names axis 'y'"):
        interpreted(lambda x: mrt.psum(x, "y"))(np.arange(6))
    with pytest.raises(TypeError, match="psum: x must be a number"):
        interpreted(lambda x: mrt.psum("text", "x"))(np.arange(6))
    with pytest.raises(mrt.CompileError, match="different nesting or rank"):
        interpreted(lambda x: x if x[0] else x[0])(np.arange(6))


def test_waiting_for_a_launch_on_the_own_device_is_no_hang():
    holder = types.SimpleNamespace(array=mrt.device_put(np.ones(3)))
    with pytest.raises(mrt.FailedPreconditionError, match="cannot wait for a launch"):
        mrt.kernel(lambda: float(mrt.jit(lambda x: x.sum())(holder.array)), interpret=True)()


def test_a_donated_block_is_writable():
    def kernel(x):
        x += 1
        return x

    np.testing.assert_array_equal(interpreted(kernel, donate_argnums=0)(np.arange(3)), [1, 2, 3])


def test_an_executable_runs_while_the_host_feeds_it(client):
    def kernel(x):
        return mrt.psum(x + mrt.infeed(np.empty(2)), "replica")

    executable = client.compile(
        kernel,
        [mrt.ShapeSpec((), np.float64)],
        device_assignment=client.default_device_assignment(2),
        interpret=True,
    )
    run = executable.execute([[1.0], [2.0]])
    for device in executable.devices:
        device.transfer_to_infeed(np.array([10.0, 20.0]))
    assert [row[0].to_numpy().tolist() for row in run.outputs] == [[23.0, 43.0]] * 2
    with pytest.raises(mrt.UnimplementedError, match="no machine code"):
        executable.serialize()


def _draw(seed):
    np.random.seed(seed + mrt.axis_index("x"))
    first = np.random.random(2)
    mrt.barrier("x")
    return np.concatenate((first, np.random.random(2)))


@pytest.mark.parametrize("interpret", [False, True])
def test_seeded_streams_are_repeatable_and_distinct(interpret):
    draw = mrt.shard_map(
        _draw, mesh=mrt.make_mesh(3, "x"), in_specs=P(), out_specs=P("x"), interpret=interpret
    )
    expected = np.concatenate([np.random.RandomState(7 + index).random(4) for index in range(3)])
    for _ in range(2):
        np.testing.assert_array_equal(draw(7), expected)


@pytest.mark.parametrize("variable", ["MINIRT_INTERPRET", "NUMBA_DISABLE_JIT"])
def test_the_environment_turns_it_on(variable, monkeypatch):
    monkeypatch.setenv(variable, "1")
    source = """
        import numpy as np, minirt as mrt
        client = mrt.Client(4)
        mrt.set_default_client(client)

        @mrt.pmap
        def kernel(x):
            if mrt.axis_index() == 0:
                breakpoint()
            return mrt.psum(x)

        print(kernel(np.arange(4)).tolist())
        buffers = [client.buffer_from_host(d.id, d) for d in client.devices()]
        print([int(b.to_numpy()) for b in client.all_reduce(buffers, [[0, 1], [2, 3]])])
    """
    done = run_script(source, input="p np.sqrt(x + 1764).item()\nc\n")
    assert done.returncode == 0, done.stderr
    assert "42.0" in done.stdout
    assert done.stdout.endswith("[6, 6, 6, 6]\n[1, 1, 5, 5]\n")
