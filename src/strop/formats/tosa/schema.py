"""TOSA's operators and attributes, and the fields of its flatbuffers, under the names that MLIR uses."""

from __future__ import annotations

from strop.formats.flatbuffer import Schema
from strop.ir import Graph, Variable

# In the order of their numbers, which their attribute tables share.
OPERATORS_1_0 = """
    argmax avg_pool2d conv2d conv3d depthwise_conv2d fft2d matmul max_pool2d rfft2d transpose_conv2d clamp erf sigmoid
    tanh add arithmetic_right_shift bitwise_and bitwise_or bitwise_xor intdiv logical_and logical_left_shift
    logical_right_shift logical_or logical_xor maximum minimum mul pow sub table abs bitwise_not ceil clz cos exp floor
    log logical_not negate reciprocal rsqrt sin select equal greater greater_equal reduce_all reduce_any reduce_max
    reduce_min reduce_product reduce_sum concat pad reshape reverse slice tile transpose gather scatter resize cast
    rescale const identity custom cond_if while_loop variable variable_write variable_read const_shape
"""
OPERATORS_1_1 = """
    matmul_t_block_scaled cast_from_block_scaled cast_to_block_scaled dim concat_shape add_shape sub_shape mul_shape
    slice_shape exp2_shape log2_ceil_shape log2_floor_shape max_shape min_shape mod_shape div_ceil_shape
    div_floor_shape assert_equal_shape conv2d_block_scaled max_pool2d_adaptive avg_pool2d_adaptive
    reshape_block_scaled row_gather_block_scaled row_gather matmul_t argmin
"""
OPERATORS = (OPERATORS_1_0 + OPERATORS_1_1).split()
REGIONS = {"tosa.cond_if": ("then_graph", "else_graph"), "tosa.while_loop": ("cond_graph", "body_graph")}

_AXIS, _NAN, _POOL = "axis:i32 ", "nan_mode:NanMode ", "kernel:[i32] stride:[i32] pad:[i32] "
ATTRIBUTES = {
    **dict.fromkeys(OPERATORS, ""),
    **dict.fromkeys(["argmax", "argmin", "reduce_max", "reduce_min"], _AXIS + _NAN),
    **dict.fromkeys(["reduce_all", "reduce_any", "reduce_product", "reduce_sum", "concat", "reverse", "dim"], _AXIS),
    **dict.fromkeys(["maximum", "minimum"], _NAN),
    **dict.fromkeys(
        ["conv2d", "conv3d", "depthwise_conv2d"], "pad:[i32] stride:[i32] dilation:[i32] local_bound:bool acc_type:Type"
    ),
    "arithmetic_right_shift": "round:bool",
    "avg_pool2d": _POOL + "acc_type:Type",
    "cast": "input_unsigned:bool",
    "clamp": "min_val:bytes max_val:bytes " + _NAN,
    "cond_if": "then_graph:str else_graph:str",
    "custom": "operator_name:str domain_name:str implementation_attrs:bytes",
    "fft2d": "inverse:bool local_bound:bool",
    "max_pool2d": _POOL + _NAN,
    "rescale": "scale32:bool rounding_mode:RoundingMode per_channel:bool input_unsigned:bool output_unsigned:bool",
    "resize": "mode:ResizeMode",
    "rfft2d": "local_bound:bool",
    "transpose": "perms:[i32]",
    "transpose_conv2d": "out_pad:[i32] stride:[i32] local_bound:bool acc_type:Type",
    "while_loop": "cond_graph:str body_graph:str",
}

SCHEMA = Schema(
    tables={
        **ATTRIBUTES,
        "Header": "version:Version",
        "File": "version:Version regions:[Region] - compatibility:Compatibility",
        "Compatibility": "- features:u64",
        "Version": "major:i32=-1 minor:i32=-1 patch:i32=-1 draft:bool=1",
        "Region": "name:str blocks:[Block]",
        "Block": "name:str operators:[Operator] tensors:[Tensor] inputs:[str] outputs:[str] shapes:[Shape]",
        "Operator": "op:Op attribute:Attribute inputs:[str] outputs:[str]",
        "Tensor": "name:str shape:[i32] type:Type data:bytes variable:bool unranked:bool variable_name:str "
        "offset:u64 size:u64 scale_type:Type",
        "Shape": "name:str rank:u32 data:bytes",
    },
    enums={
        "Op": f"u32 UNKNOWN {' '.join(OPERATORS)}",
        "Type": "u32 UNKNOWN i1 i4 i8 i16 i32 i48 f32 f16 bf16 shape f8E4M3FN f8E5M2 f6E2M3FN f6E3M2FN f4E2M1FN "
        "f8E8M0FNU i64 mxint8",
        "NanMode": "u32 UNKNOWN PROPAGATE IGNORE",
        "ResizeMode": "u32 UNKNOWN NEAREST_NEIGHBOR BILINEAR",
        "RoundingMode": "u32 UNKNOWN SINGLE_ROUND INEXACT_ROUND DOUBLE_ROUND",
    },
    unions={"Attribute": f"NONE {' '.join(OPERATORS)}"},
    identifier=b"TOSA",
)
ATTRIBUTE_NAMES = {field.name for op in OPERATORS for field in SCHEMA.tables[op]}
KNOWN_FEATURES = 0b110  # block-scaled types, which are refused where they are used, and the cast of unsigned integers


def attributes_of(op: str) -> list[str]:
    return [field.name for field in SCHEMA.tables.get(op.removeprefix("tosa."), [])]


def variables_of(graph: Graph) -> list[Variable]:
    nodes = [node for function in (graph, *graph.entries.values()) for node in function.walk()]
    return list(dict.fromkeys(node.attrs["variable"] for node in nodes if "variable" in node.attrs))
