"""Modules written by hand: the modes of the collectives, the forms of input, and refusals."""

import io

import jax
import numpy as np
import pytest
from ir_running import interpret_all

import minirt as mrt
from minirt.compile.stablehlo import parse_module, read_module, temporary_module

CHANNEL = "channel_handle = #stablehlo.channel_handle<handle = 1, type = 0>"
GLOBAL = f"{CHANNEL}, use_global_device_ids"
ONE = "tensor<1xi32>"


def module(body, result=ONE, parameter=ONE, before="", grid=(2, 2)):
    counts = f"mhlo.num_replicas = {grid[0]} : i32, mhlo.num_partitions = {grid[1]} : i32"
    return f"""module attributes {{{counts}}} {{
      {before}
      func.func @main(%x: {parameter}) -> {result} {{
        {body}
        return %y : {result}
      }}
    }}"""


def table(rows):
    return f"dense<{rows}> : tensor<{len(rows)}x{len(rows[0])}xi64>"


def results(client, text, arguments=None):
    """Each device's one result, on which the interpreter and the compiled code agree."""
    executable = client.compile_stablehlo(text)
    if arguments is None:
        arguments = [np.int32([10 + i]) for i in range(len(executable.devices))]
    buffers = [
        [client.buffer_from_host(*pair)] for pair in zip(arguments, executable.devices, strict=True)
    ]
    found = [np.asarray(y).tolist() for (y,) in executable.execute(buffers).outputs]
    assert found == [
        y.tolist() for (y,) in interpret_all(read_module(text), [[x] for x in arguments])
    ]
    return found


def mesh_axes(mesh, axis):
    return (
        f"#stablehlo.replica_group_mesh_axes<mesh = {mesh}, axes = [#stablehlo.axis_ref<{axis}>]>"
    )


SUB_AXIS = 'name = "a", sub_axis_info = (1)2'


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        (table([[1, 0]]), [[12, 10], [13, 11]] * 2),
        ("dense<> : tensor<0x0xi64>", [[10, 12], [11, 13]] * 2),
        (f"{table([[0, 1]])}, {CHANNEL}", [[10, 12, 11, 13]] * 4),
        (f"{table([[0, 3], [2, 1]])}, {GLOBAL}", [[10, 13], [12, 11], [12, 11], [10, 13]]),
        (mesh_axes("@line", SUB_AXIS) + f", {GLOBAL}", [[10, 12], [11, 13]] * 2),
        (mesh_axes("@turned", 'name = "b"') + f", {GLOBAL}", [[11, 10]] * 2 + [[13, 12]] * 2),
    ],
)
def test_group_modes(client, groups, expected):
    meshes = """sdy.mesh @line = <["a"=4]>
                sdy.mesh @turned = <["a"=2, "b"=2], device_ids=[3, 2, 1, 0]>"""
    result = f"tensor<{len(expected[0])}xi32>"
    body = f"""%y = "stablehlo.all_gather"(%x) {{all_gather_dim = 0, replica_groups = {groups}}}
               : ({ONE}) -> {result}"""
    assert results(client, module(body, result, before=meshes)) == expected


@pytest.mark.parametrize(
    ("name", "attributes", "expected"),
    [
        ("permute", f"source_target_pairs = {table([[0, 1]])}", [0, 0, 10, 11]),
        ("permute", f"source_target_pairs = {table([[0, 1]])}, {CHANNEL}", [0, 10, 0, 12]),
        ("broadcast", f"replica_groups = {table([[1, 0]])}", [12, 13, 12, 13]),
        ("broadcast", f"replica_groups = {table([[1]])}, {CHANNEL}", [0, 11, 0, 13]),
    ],
)
def test_devices_that_receive_nothing_get_zeros(client, name, attributes, expected):
    body = f'%y = "stablehlo.collective_{name}"(%x) {{{attributes}}} : ({ONE}) -> {ONE}'
    assert results(client, module(body)) == [[y] for y in expected]


def test_all_reduce_folds_any_body_from_the_left(client):
    body = f"""
      %ten = stablehlo.constant dense<10> : tensor<i32>
      %y = "stablehlo.all_reduce"(%x) ({{
        ^bb0(%a: tensor<i32>, %b: tensor<i32>):
          %shifted = stablehlo.multiply %a, %ten : tensor<i32>
          %c = stablehlo.add %shifted, %b : tensor<i32>
          stablehlo.return %c : tensor<i32>
      }}) {{replica_groups = {table([[2, 0, 1]])}}} : ({ONE}) -> {ONE}"""
    assert results(client, module(body, grid=(3, 1)), np.int32([[1], [2], [3]])) == [[312]] * 3


def test_ids_and_tuples(client):
    pair = "tuple<tensor<ui32>, tuple<tensor<ui32>, !stablehlo.token>>"
    inner = "tuple<tensor<ui32>, !stablehlo.token>"
    body = f"""
      %r = stablehlo.replica_id : tensor<ui32>
      %p = stablehlo.partition_id : tensor<ui32>
      %token = stablehlo.after_all : !stablehlo.token
      %inner = stablehlo.tuple %p, %token : {inner}
      %both = stablehlo.tuple %r, %inner : {pair}
      %second = stablehlo.get_tuple_element %both[1] : ({pair}) -> {inner}
      %q = stablehlo.get_tuple_element %second[0] : ({inner}) -> tensor<ui32>
      %y = stablehlo.shift_left %q, %r : tensor<ui32>"""
    assert results(client, module(body, "tensor<ui32>", grid=(2, 3))) == [0, 1, 2, 0, 2, 4]


def test_cholesky_operation(client):
    square, a = "tensor<2x2xf64>", np.array([[4.0, 99], [2, 10]])
    text = module(
        f"%y = stablehlo.cholesky %x, lower = true : {square}", square, square, grid=(1, 1)
    )
    executable = client.compile_stablehlo(text)
    for x, expected in ((a, [[2, 0], [1, 3]]), (-a, [[np.nan, 0], [np.nan, np.nan]])):
        ((y,),) = executable.execute([[client.buffer_from_host(x, client.devices()[0])]]).outputs
        np.testing.assert_array_equal(y, expected)


def test_rng_draws_anew_within_its_limits(client):
    text = jax.jit(lambda: jax.lax.rng_uniform(2.0, 3.0, (2000,))).lower().as_text()
    executable = client.compile_stablehlo(text)
    first, second = (np.asarray(executable.execute([[]]).outputs[0][0]) for _ in range(2))
    assert 2 <= first.min() < 2.1 and 2.9 < first.max() < 3
    assert not np.array_equal(first, second)


def test_a_context_is_reused_but_retires_before_it_holds_much():
    text = module(f"%y = stablehlo.not %x : {ONE}").encode()
    contexts = []
    for program in [text] * 2 + [text + b" " * 2**20] * 25:
        with temporary_module(program) as parsed:
            contexts.append(parsed.context)
    assert contexts[0] is contexts[1] and contexts[-1] is not contexts[0]


def test_text_bytecode_and_portable_artifact_with_donation(client):
    function, x = jax.jit(lambda x: 2 * x, donate_argnums=0), np.arange(3.0)
    text, bytecode = function.lower(x).as_text(), io.BytesIO()
    parse_module(text).operation.write_bytecode(bytecode)
    artifact = jax.export.export(function)(x).mlir_module_serialized
    device = client.devices()[2]
    for program in (text, text.encode(), bytecode.getvalue(), artifact):
        executable = client.compile_stablehlo(program, device_assignment=[[device.id]])
        buffer = client.buffer_from_host(x, device)
        restored = client.deserialize_executable(executable.serialize())
        np.testing.assert_array_equal(restored.execute([[buffer]]).outputs[0][0], 2 * x)
        assert buffer.is_deleted()


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("func.func @main(", "not valid StableHLO"),
        (b"ML\xefR\x00garbage", "not valid StableHLO"),
        ("module {}", "function named main"),
        (module(f"%y = stablehlo.custom_call @mine(%x) : ({ONE}) -> {ONE}"), "registered for mine"),
        (module(f"%y = call @main(%x) : ({ONE}) -> {ONE}"), "recursive"),
        (module("%y = stablehlo.not %x : tensor<?xi1>", *["tensor<?xi1>"] * 2), "dynamic shape"),
        (module("%y = stablehlo.not %x : tensor<i7>", *["tensor<i7>"] * 2), "tensor<i7>"),
        (
            module(
                f'%y = "stablehlo.cross-replica-sum"(%x) {{replica_groups = {table([[0, 1]])}}} '
                f": ({ONE}) -> {ONE}"
            ),
            "stablehlo.cross-replica-sum is not supported",
        ),
        (
            module(
                f'%y = "stablehlo.collective_broadcast"(%x) {{replica_groups = {table([[0, 5]])}}} '
                f": ({ONE}) -> {ONE}"
            ),
            "runs on 2 replica",
        ),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_refusals_name_their_cause(client, program, message):
    with pytest.raises(mrt.CompileError, match=message):
        client.compile_stablehlo(program)


def test_wrong_arguments(client):
    with pytest.raises(TypeError, match="as_text"):
        client.compile_stablehlo(np.sin)
    with pytest.raises(ValueError, match=r"shape \(2, 2\)"):
        client.compile_stablehlo(module(f"%y = stablehlo.not %x : {ONE}"), device_assignment=[[0]])
