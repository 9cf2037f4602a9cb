"""TOSA's text in each spelling, and its operators against NumPy and Python's integers."""

import numpy as np
import pytest
from tosa_programs import real, traced, whole

import strop
from strop import ModelError
from strop.formats import tosa
from strop.formats.tosa.schema import SCHEMA

DEVICES = pytest.mark.parametrize("device", ["reference", "native"])
T = "tensor<2x3xf32>"
V = "tensor<3xi32>"


def function(arguments, body, result):
    """A program whose result is %r."""
    return f"func.func @main({arguments}) -> {result} {{\n{body}\nreturn %r : {result}\n}}\n"


def run(text, *inputs, device="reference"):
    return strop.load(text.encode(), device=device).run(*inputs)[0]


def const(name, values, type):
    return f'%{name} = "tosa.const"() <{{values = dense<{values}> : tensor<{type}>}}> : () -> tensor<{type}>\n'


SHAPE = "dense<[3, 2]> : tensor<2xindex>"
RESHAPE = f"%r = tosa.reshape %x, %s : ({T}, !tosa.shape<2>) -> tensor<3x2xf32>"


@pytest.mark.parametrize(
    "body",
    [
        f'%r = "tosa.reshape"(%x) {{new_shape = [3, 2]}} : ({T}) -> tensor<3x2xf32>',
        f"%r = tosa.reshape %x {{new_shape = array<i64: -1, 2>}} : ({T}) -> tensor<3x2xf32>",
        f"%s = tosa.const_shape {{values = {SHAPE}}} : () -> !tosa.shape<2>\n{RESHAPE}",
        f"%s = tosa.const_shape values({SHAPE}) : () -> !tosa.shape<2> // a comment\n{RESHAPE} loc(#somewhere)",
        f'%s = "tosa.const_shape"() <{{values = {SHAPE}}}> : () -> !tosa.shape<2>\n{RESHAPE}',
    ],
)
@pytest.mark.parametrize(
    "wrap", ["{}", '\ufeff#a = loc("f":1:2)\nmodule @m attributes {{a.b = [1 : i8, "}}"]}} {{ {} }}']
)
def test_spellings(body, wrap):
    x = real(2, 3)
    text = wrap.format(function(f"%x: {T}", body, "tensor<3x2xf32>")).replace("\n", "\r\n")
    np.testing.assert_array_equal(run(text, x), x.reshape(3, 2))


@pytest.mark.parametrize(
    ("values", "type", "expected"),
    [
        ("[[1, -2], [255, 4]]", "2x2xi8", [[1, -2], [-1, 4]]),
        ("7", "3xi16", [7, 7, 7]),
        ('"0x0100FEFF"', "2xi16", [1, -2]),
        ('"0xFEFFFFFFFFFF"', "2xi48", [-2, -2]),
        ('"0x010E"', "2xi4", [1, -2]),
        ('"0x05"', "3xi1", [True, False, True]),
        ('"0x010001"', "3xi1", [True, False, True]),
        ("[0xFF800000, 1.5e+00, 0x7FC00000]", "3xf32", [-np.inf, 1.5, np.nan]),
        ("[0x7F80, 2.0]", "2xbf16", [np.inf, 2]),
    ],
)
def test_constants(values, type, expected):
    graph = tosa.read(function("", const("r", values, type), f"tensor<{type}>").encode())
    for form in (graph, *[tosa.read(tosa.write(graph, text)) for text in (True, False)]):
        np.testing.assert_array_equal(strop.load(form, device="reference").run()[0].astype(float), expected)


def test_resources_quantised_types_names_and_entries():
    quantised = "tensor<2x!quant.uniform<i8<-127:127>:f32, 5.0e-01:-3>>"
    text = f"""
    func.func private @other(%x: tensor<?xf32>) -> tensor<?xf32> {{ return %x : tensor<?xf32> }}
    func.func @main(%x: {quantised} {{tosa.tensor_name = "a\\22b"}}) -> tensor<2xi16> {{
      %r = "tosa.const"() <{{values = dense_resource<blob> : tensor<2xi16>}}> : () -> tensor<2xi16>
      return %r : tensor<2xi16>
    }}
    {{-# dialect_resources: {{ builtin: {{ blob: "0x0200000001000200" }} }} #-}}"""
    graph = tosa.read(text.encode())
    assert (graph.inputs[0].name, graph.inputs[0].quantization) == ('a"b', strop.Quantization(0.5, -3))
    assert graph.outputs[0].data.tolist() == [1, 2]
    assert list(graph.entries) == ["other"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f"%r = tosa.abs %y : ({T}) -> {T}", "line 2, column 15: %y is not defined"),
        (f"%r = tosa.abs %x ({T}) -> {T}", r"line 2, column 18: expected ':', found '\(tensor"),
        (f"%r = tosa.abs %x : ({V}) -> {T}", r"line 2, column 21: %x is float32\[2, 3\], not int32\[3\]"),
        (f"%x = tosa.abs %x : ({T}) -> {T}", "line 2, column 1: %x is defined twice"),
        (f"%r = tosa.abs %x : ({T}) -> tensor<2xi7>", "line 2, column 41: unsupported element type i7"),
        (const("r", "[1.0, 2.0]", "2x3xf32"), "line 2.*2 elements do not make"),
        (const("r", "300", "3xi8"), "line 2.*out of range for i8"),
        (const("r", "0", "99999x99999x99999xi8"), "line 2.*max_tensor_bytes"),
        ("%r = tosa.abs %x {a = " + "[" * 5000, "line 2.*max_nesting"),
        ('"tosa.b"() ({' * 5000, "line 2.*max_nesting"),
        (f"%r = tosa.reduce_sum %x axis(1) : ({T}) -> {T}", r"tosa.reduce_sum '%r': gives float32\[2, 1\]"),
        (f"%r = tosa.novel %x : ({T}) -> {T}", "tosa.novel"),
    ],
    ids=range(12),
)
def test_errors_say_where(body, message):
    with pytest.raises(ModelError, match=message):
        strop.load(function(f"%x: {T}", body, T).encode())


@pytest.mark.parametrize("text", [True, False])
@pytest.mark.parametrize("name", ["int8 layer rounding twice", "loops", "state"])
def test_damaged_files_are_refused_cleanly(name, text):
    rng, original = np.random.default_rng(3), tosa.write(traced(name)[0], text)
    refused = 0
    for _ in range(150):
        data, at = bytearray(original), rng.integers(8, len(original))
        data[at : at + 1 + text * rng.integers(4)] = [rng.choice(list(original)) if text else rng.integers(256)]
        try:
            strop.load(bytes(data), device="reference")
        except ModelError:
            refused += 1
    assert refused > 10


def scaled(value, multiplier, shift, twice):
    """The specification's `apply_scale_32`."""
    nudge = (2**30 if value >= 0 else -(2**30)) if twice and shift > 31 else 0
    return (value * multiplier + 2 ** (shift - 1) + nudge) >> shift


@DEVICES
@pytest.mark.parametrize("twice", [True, False])
@pytest.mark.parametrize("known", [True, False])
def test_rescale(device, twice, known):
    multipliers, shifts = [2**30, 2**31 - 1, 1234567890, 2**30, 2**30 + 5], [30, 32, 38, 33, 62]
    x, X = whole(np.int32, 200, 5, limit=9000), "tensor<200x5xi32>"
    body = const("z", 0, "1xi32") + known * (const("m", multipliers, "5xi32") + const("s", shifts, "5xi8"))
    body += f"""%r = tosa.rescale %x, %m, %s, %z, %z rounding_mode<{"DOUBLE" if twice else "SINGLE"}_ROUND>
        per_channel(true) : ({X}, tensor<5xi32>, tensor<5xi8>, tensor<1xi32>, tensor<1xi32>) -> {X}"""
    arguments = f"%x: {X}" if known else f"%x: {X}, %m: tensor<5xi32>, %s: tensor<5xi8>"
    inputs = [x] if known else [x, np.int32(multipliers), np.int8(shifts)]
    expected = [[scaled(*each, twice) for each in zip(row, multipliers, shifts)] for row in x.tolist()]
    assert run(function(arguments, body, X), *inputs, device=device).tolist() == expected


@DEVICES
def test_a_quantised_network_of_version_0_80(device):
    x, weights = whole(np.int8, 2, 3), whole(np.int8, 2, 4)
    body = f"""
      %pads = "tosa.const"() {{value = dense<[[0, 0], [1, 0]]> : tensor<2x2xi32>}} : () -> tensor<2x2xi32>
      %order = "tosa.const"() {{value = dense<[1, 0]> : tensor<2xi32>}} : () -> tensor<2xi32>
      {const("w", weights.tolist(), "2x4xi8")} {const("b", [5, -70], "2xi32")}
      %0 = tosa.pad %x, %pads {{quantization_info = #tosa.pad_quant<input_zp = -7>}}
         : (tensor<2x3xi8>, tensor<2x2xi32>) -> tensor<2x4xi8>
      %1 = tosa.fully_connected %0, %w, %b {{quantization_info = #tosa.conv_quant<input_zp = -7, weight_zp = 2>}}
         : (tensor<2x4xi8>, tensor<2x4xi8>, tensor<2xi32>) -> tensor<2x2xi32>
      %2 = tosa.rescale %1 {{double_round = true, input_zp = 0 : i32, multiplier = array<i32: 1500000000>,
         output_zp = 4 : i32, per_channel = false, scale32 = true, shift = array<i8: 38>}}
         : (tensor<2x2xi32>) -> tensor<2x2xi8>
      %3 = tosa.clamp %2 {{min_int = -50 : i64, max_int = 999 : i64, min_fp = 0.0 : f32, max_fp = 0.0 : f32}}
         : (tensor<2x2xi8>) -> tensor<2x2xi8>
      %r = tosa.transpose %3, %order : (tensor<2x2xi8>, tensor<2xi32>) -> tensor<2x2xi8>"""
    totals = (x.astype(int) + 7) @ (weights[:, 1:].astype(int) - 2).T + [5, -70]
    expected = np.clip(
        [[scaled(total, 1500000000, 38, True) + 4 for total in row] for row in totals.tolist()], -50, 127
    )
    text = function("%x: tensor<2x3xi8>", body, "tensor<2x2xi8>")
    np.testing.assert_array_equal(run(text, x, device=device), expected.T)
    np.testing.assert_array_equal(strop.load(tosa.write(tosa.read(text.encode()), False)).run(x)[0], expected.T)


@DEVICES
def test_table_interpolates(device):
    x, table = whole(np.int16, 300, limit=40000), whole(np.int16, 513, limit=9000).astype(int)
    body = const("t", table.tolist(), "513xi16")
    body += "%r = tosa.table %x, %t : (tensor<300xi16>, tensor<513xi16>) -> tensor<300xi32>"
    result = run(function("%x: tensor<300xi16>", body, "tensor<300xi32>"), x, device=device)
    np.testing.assert_array_equal(result, 128 * np.interp(x, np.arange(-32768, 32769, 128), table))


@DEVICES
@pytest.mark.parametrize(
    ("op", "type", "expected"),
    [
        ("reduce_max %x axis(1)", "2x1xf32", [[np.nan], [np.nan]]),
        ("reduce_max %x axis(1) nan_mode<IGNORE>", "2x1xf32", [[5], [np.nan]]),
        ("argmax %x axis(1)", "2xi32", [1, 0]),
        ("argmax %x axis(1) nan_mode<IGNORE>", "2xi32", [2, 0]),
        ("clamp %x min_val(0.0 : f32) max_val(4.0 : f32) nan_mode<IGNORE>", "2x3xf32", [[1, 0, 4], [0, 0, 0]]),
    ],
)
def test_nan_modes(device, op, type, expected):
    text = function(f"%x: {T}", f"%r = tosa.{op} : ({T}) -> tensor<{type}>", f"tensor<{type}>")
    np.testing.assert_array_equal(run(text, np.float32([[1, np.nan, 5], [np.nan] * 3]), device=device), expected)


@DEVICES
def test_control_flow_that_uses_outer_values_and_a_variable(device):
    one, flag = "tensor<i32>", "tensor<i1>"
    body = f"""
      %start = tosa.variable_read @last : {one}
      %grown:1 = tosa.while_loop (%i = %start) : ({one}) -> {one} {{
        %more = tosa.greater %limit, %i : ({one}, {one}) -> {flag}
        tosa.yield %more : {flag}
      }} do {{
      ^bb0(%i: {one}):
        %next = tosa.add %i, %i : ({one}, {one}) -> {one}
        tosa.yield %next : {one}
      }}
      tosa.variable_write @last, %grown#0 : {one}
      %r = tosa.cond_if %negate -> ({one}) {{
        %0 = tosa.negate %grown : ({one}) -> {one}
        tosa.yield %0 : {one}
      }} else {{
        tosa.yield %grown : {one}
      }}"""
    text = f"tosa.variable @last = dense<3> : {one}\n" + function(f"%limit: {one}, %negate: {flag}", body, one)
    for program in (text.encode(), *[tosa.write(tosa.read(text.encode()), form) for form in (True, False)]):
        model = strop.load(program, device=device)
        assert [model.run(*inputs)[0] for inputs in [(20, False), (5, True), (25, True)]] == [24, -24, -48]


@DEVICES
def test_sizes_that_vary(device):
    X = "tensor<?x3xf32>"
    model = strop.load(function(f"%x: {X}", f"%r = tosa.reverse %x axis(0) : ({X}) -> {X}", X).encode(), device=device)
    for x in (real(2, 3), real(5, 3)):
        np.testing.assert_array_equal(model.run(x)[0], x[::-1])


def program(line, type="f32"):
    tensor, zero = f"tensor<1x{type}>", f'"tosa.const"() {{values = dense<3> : tensor<1x{type}>}}'
    return f"""func.func @main(%x: {tensor}) -> {tensor} {{
        %three = {zero} : () -> {tensor}
        %y = {line.replace("T", tensor)} -> {tensor}
        return %y : {tensor}
    }}""".encode()


@pytest.mark.parametrize(
    ("line", "type", "message"),
    [
        ("tosa.add %x, %x {shift = 1 : i8} : (T, T)", "i32", "no use for the attribute shift"),
        ("tosa.abs %x {input_zp = 1 : i32} : (T)", "i32", "no use for the attribute input_zp"),
        ('tosa.maximum %x, %x {nan_mode = "zero"} : (T, T)', "f32", "nan_mode cannot be zero"),
        ("tosa.negate %x, %three, %three : (T, T, T)", "i32", "must be 0 for these types, not 3"),
    ],
)
def test_what_an_operator_would_overlook_is_refused(line, type, message):
    with pytest.raises(strop.ModelError, match=message):
        strop.load(program(line, type), device="reference")


def test_a_tool_s_own_attributes_are_passed_over():
    model = strop.load(program('tosa.add %x, %three {layer_name = "a"} : (T, T)', "i32"), device="reference")
    assert model.run(np.int32([1]))[0].tolist() == [4]


def test_a_flatbuffer_that_needs_a_newer_reader_is_refused():
    file = SCHEMA.read(tosa.write(tosa.read(program("tosa.abs %x : (T)")), text=False), "File")
    assert strop.load(SCHEMA.write(file | {"compatibility": {"features": 4}}, "File"), device="reference").inputs
    with pytest.raises(strop.ModelError, match=r"features \(0x8\)"):
        strop.load(SCHEMA.write(file | {"compatibility": {"features": 12}}, "File"))
