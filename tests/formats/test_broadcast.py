"""Make-broadcastable, on graphs and on text."""

import numpy as np
import pytest
from tosa_programs import real

import strop
from strop import ModelError
from strop.formats import tosa
from strop.formats.broadcast import make_broadcastable
from strop.formats.tosa import text_edit

A, B = "tensor<3x1xf32>", "tensor<2x3x4xf32>"
RAISED = "tensor<1x3x1xf32>"


def program(*lines, keyword="func.func", a=A):
    body = "".join(f"\t{line}\r\n" for line in lines)
    return f"// kept\r\n{keyword} @f(%a: {a}, %broadcast0: {B})   -> {B} {{\r\n{body}\treturn %r : {B}\r\n}}"


@pytest.mark.parametrize(
    ("keyword", "call", "added"),
    [
        (
            "func",
            '"tosa.add"({}, %broadcast0)',
            [f'%broadcast1 = "tosa.reshape"(%a) {{new_shape = [1, 3, 1]}} : ({A}) -> {RAISED}'],
        ),
        (
            "func.func",
            "tosa.mul {}, %broadcast0 {{shift = 0 : i8}}",
            [f"%broadcast1 = tosa.reshape %a {{new_shape = array<i64: 1, 3, 1>}} : ({A}) -> {RAISED}"],
        ),
        (
            "func.func",
            "tosa.sub {},%broadcast0",
            [
                '%broadcast2 = "tosa.const_shape"() <{values = dense<[1, 3, 1]> : tensor<3xindex>}>'
                " : () -> !tosa.shape<3>",
                f"%broadcast1 = tosa.reshape %a, %broadcast2 : ({A}, !tosa.shape<3>) -> {RAISED}",
            ],
        ),
    ],
)
def test_text_changes_only_where_it_must(keyword, call, added):
    before = program(f"%r = {call.format('%a')} : ({A}, {B}) -> {B}  // why", keyword=keyword)
    after = program(*added, f"%r = {call.format('%broadcast1')} : ({RAISED}, {B}) -> {B}  // why", keyword=keyword)
    assert text_edit.make_broadcastable(before) == after == text_edit.make_broadcastable(after)
    inputs = real(3, 1), real(2, 3, 4)
    np.testing.assert_array_equal(*[strop.load(text.encode()).run(*inputs) for text in (before, after)])


def test_incompatible_shapes_are_both_named():
    text = program(f"%r = tosa.add %a, %broadcast0 : (tensor<5xf32>, {B}) -> {B}", a="tensor<5xf32>")
    with pytest.raises(ModelError, match=r"line 3, column 2: shapes \[5\] and \[2, 3, 4\]"):
        text_edit.make_broadcastable(text)
    with pytest.raises(ModelError, match=r"tosa.add '%r': shapes \[5\] and \[2, 3, 4\]"):
        make_broadcastable(tosa.read(text.encode()))


def test_primitives_get_equal_ranks_and_the_original_stays():
    inputs = real(4), real(2, 3, 4)
    graph = strop.trace(lambda a, b: (a + b) * 2 - b, *inputs)
    printed, result = str(graph), make_broadcastable(graph)
    assert [node.op for node in result.nodes] == ["reshape", "add", "mul", "sub"]
    assert {x.rank for node in result.nodes[1:] for x in node.inputs} == {3}
    assert str(graph) == printed and all(node.output.producer is node for node in (*graph.nodes, *result.nodes))
    np.testing.assert_array_equal(strop.load(result).run(*inputs)[0], (inputs[0] + inputs[1]) * 2 - inputs[1])
