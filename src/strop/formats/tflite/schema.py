"""The fields of TFLite and Circle files that strop uses. Circle extends TFLite, and numbers a few things otherwise."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from strop.formats.flatbuffer import Schema, numbered

OPERATORS = """
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE EMBEDDING_LOOKUP FLOOR
    FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOGISTIC
    LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH
    SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER
    BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE
    BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM
    ARG_MAX MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE
    TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK
    LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL
    FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL
    REVERSE_V2 ADD_N GATHER_ND COS WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND
    HARD_SWISH IF WHILE NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM
    BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG REAL COMPLEX_ABS
    HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE
    ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU
    DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2
    UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR RIGHT_SHIFT STABLEHLO_LOGISTIC STABLEHLO_ADD STABLEHLO_DIVIDE
    STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_RESHAPE STABLEHLO_CLAMP STABLEHLO_CONCATENATE
    STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CONVOLUTION STABLEHLO_SLICE STABLEHLO_CUSTOM_CALL STABLEHLO_REDUCE
    STABLEHLO_ABS STABLEHLO_AND STABLEHLO_COSINE STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR STABLEHLO_LOG
    STABLEHLO_MINIMUM STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER STABLEHLO_REMAINDER STABLEHLO_RSQRT
    STABLEHLO_SELECT STABLEHLO_SUBTRACT STABLEHLO_TANH STABLEHLO_SCATTER STABLEHLO_COMPARE STABLEHLO_CONVERT
    STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA STABLEHLO_DOT_GENERAL
    STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE STABLEHLO_GATHER STABLEHLO_TRANSPOSE DILATE
    STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT STABLEHLO_CBRT STABLEHLO_CASE
"""
CIRCLE_OPERATORS = "ATTENTION=-9 RUN_MODEL ROPE RMS_NORM GRU BCQ_GATHER BCQ_FULLY_CONNECTED INSTANCE_NORM"

FUSED = "fused_activation_function:ActivationFunctionType"
STRIDES = "padding:Padding stride_w:i32 stride_h:i32"
DILATIONS = "dilation_w_factor:i32=1 dilation_h_factor:i32=1"
ASYMMETRIC = "asymmetric_quantize_inputs:bool"
CLIPS = "cell_clip:f32 proj_clip:f32"
BIAS = "quantized_bias_type:TensorType"
LOOP = "cond_subgraph_index:i32 body_subgraph_index:i32"

# Options tables that have fields, as "Table=its number in the union": (the operators that use it, its fields).
OPTIONS = {
    "Conv2DOptions=1": ("CONV_2D", f"{STRIDES} {FUSED} {DILATIONS} {BIAS}"),
    "DepthwiseConv2DOptions=2": ("DEPTHWISE_CONV_2D", f"{STRIDES} depth_multiplier:i32 {FUSED} {DILATIONS}"),
    "LSHProjectionOptions=4": ("LSH_PROJECTION", "type:LSHProjectionType"),
    "Pool2DOptions=5": (
        "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D",
        f"{STRIDES} filter_width:i32 filter_height:i32 {FUSED}",
    ),
    "SVDFOptions=6": ("SVDF", f"rank:i32 {FUSED} {ASYMMETRIC}"),
    "RNNOptions=7": ("RNN", f"{FUSED} {ASYMMETRIC}"),
    "FullyConnectedOptions=8": (
        "FULLY_CONNECTED",
        f"{FUSED} weights_format:FullyConnectedOptionsWeightsFormat keep_num_dims:bool {ASYMMETRIC} {BIAS}",
    ),
    "SoftmaxOptions=9": ("SOFTMAX", "beta:f32"),
    "ConcatenationOptions=10": ("CONCATENATION", f"axis:i32 {FUSED}"),
    "AddOptions=11": ("ADD", f"{FUSED} pot_scale_int16:bool=1"),
    "L2NormOptions=12": ("L2_NORMALIZATION", FUSED),
    "LocalResponseNormalizationOptions=13": ("LOCAL_RESPONSE_NORMALIZATION", "radius:i32 bias:f32 alpha:f32 beta:f32"),
    "LSTMOptions=14": ("LSTM", f"{FUSED} {CLIPS} kernel_type:LSTMKernelType {ASYMMETRIC}"),
    "ResizeBilinearOptions=15": ("RESIZE_BILINEAR", "- - align_corners:bool half_pixel_centers:bool"),
    "ReshapeOptions=17": ("RESHAPE", "new_shape:[i32]"),
    "SpaceToDepthOptions=19": ("SPACE_TO_DEPTH", "block_size:i32"),
    "EmbeddingLookupSparseOptions=20": ("EMBEDDING_LOOKUP_SPARSE", "combiner:CombinerType"),
    "MulOptions=21": ("MUL", FUSED),
    "GatherOptions=23": ("GATHER", "axis:i32 batch_dims:i32"),
    "ReducerOptions=27": ("MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL", "keep_dims:bool"),
    "SubOptions=28": ("SUB", f"{FUSED} pot_scale_int16:bool=1"),
    "DivOptions=29": ("DIV", FUSED),
    "SqueezeOptions=30": ("SQUEEZE", "squeeze_dims:[i32]"),
    "SequenceRNNOptions=31": ("UNIDIRECTIONAL_SEQUENCE_RNN", f"time_major:bool {FUSED} {ASYMMETRIC}"),
    "StridedSliceOptions=32": (
        "STRIDED_SLICE",
        "begin_mask:i32 end_mask:i32 ellipsis_mask:i32 new_axis_mask:i32 shrink_axis_mask:i32 offset:bool",
    ),
    "SplitOptions=35": ("SPLIT", "num_splits:i32"),
    "CastOptions=37": ("CAST", "in_data_type:TensorType out_data_type:TensorType"),
    "ArgMaxOptions=40": ("ARG_MAX", "output_type:TensorType"),
    "TransposeConvOptions=49": ("TRANSPOSE_CONV", f"{STRIDES} {FUSED} {BIAS}"),
    "SparseToDenseOptions=50": ("SPARSE_TO_DENSE", "validate_indices:bool"),
    "ShapeOptions=55": ("SHAPE", "out_type:TensorType"),
    "ArgMinOptions=57": ("ARG_MIN", "output_type:TensorType"),
    "FakeQuantOptions=58": ("FAKE_QUANT", "min:f32 max:f32 num_bits:i32 narrow_range:bool"),
    "PackOptions=59": ("PACK", "values_count:i32 axis:i32"),
    "OneHotOptions=61": ("ONE_HOT", "axis:i32"),
    "UnpackOptions=64": ("UNPACK", "num:i32 axis:i32"),
    "BidirectionalSequenceLSTMOptions=69": (
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        f"{FUSED} {CLIPS} merge_outputs:bool time_major:bool=1 {ASYMMETRIC}",
    ),
    "BidirectionalSequenceRNNOptions=70": (
        "BIDIRECTIONAL_SEQUENCE_RNN",
        f"time_major:bool {FUSED} merge_outputs:bool {ASYMMETRIC}",
    ),
    "UnidirectionalSequenceLSTMOptions=71": (
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        f"{FUSED} {CLIPS} time_major:bool {ASYMMETRIC} diagonal_recurrent_tensors:bool",
    ),
    "ResizeNearestNeighborOptions=74": ("RESIZE_NEAREST_NEIGHBOR", "align_corners:bool half_pixel_centers:bool"),
    "LeakyReluOptions=75": ("LEAKY_RELU", "alpha:f32"),
    "MirrorPadOptions=77": ("MIRROR_PAD", "mode:MirrorPadMode"),
    "SplitVOptions=79": ("SPLIT_V", "num_splits:i32"),
    "UniqueOptions=80": ("UNIQUE", "idx_out_type:TensorType=INT32"),
    "ReverseSequenceOptions=87": ("REVERSE_SEQUENCE", "seq_dim:i32 batch_dim:i32"),
    "IfOptions=92": ("IF", "then_subgraph_index:i32 else_subgraph_index:i32"),
    "WhileOptions=93": ("WHILE", LOOP),
    "DepthToSpaceOptions=94": ("DEPTH_TO_SPACE", "block_size:i32"),
    "BatchMatMulOptions=101": ("BATCH_MATMUL", f"adj_x:bool adj_y:bool {ASYMMETRIC}"),
    "CumsumOptions=102": ("CUMSUM", "exclusive:bool reverse:bool"),
    "CallOnceOptions=103": ("CALL_ONCE", "init_subgraph_index:i32"),
    "Conv3DOptions=106": (
        "CONV_3D CONV_3D_TRANSPOSE",
        f"padding:Padding stride_d:i32 stride_w:i32 stride_h:i32 {FUSED} dilation_d_factor:i32=1 {DILATIONS}",
    ),
    "VarHandleOptions=111": ("VAR_HANDLE", "container:str shared_name:str"),
    "RandomOptions=114": ("RANDOM_STANDARD_NORMAL RANDOM_UNIFORM MULTINOMIAL", "seed:i64 seed2:i64"),
    "BucketizeOptions=115": ("BUCKETIZE", "boundaries:[f32]"),
    "GeluOptions=116": ("GELU", "approximate:bool"),
}
CIRCLE_OPTIONS = {
    "RoPEOptions=249": ("ROPE", "mode:RoPEMode"),
    "RmsNormOptions=250": ("RMS_NORM", "epsilon:f32"),
    "GRUOptions=251": ("GRU", f"{FUSED} return_sequences:bool time_major:bool"),
    "BCQGatherOptions=252": ("BCQ_GATHER", "input_hidden_size:i32 axis:i32"),
    "BCQFullyConnectedOptions=253": ("BCQ_FULLY_CONNECTED", f"weights_hidden_size:i32 {FUSED}"),
    "InstanceNormOptions=254": ("INSTANCE_NORM", f"epsilon:f32 {FUSED}"),
}
# The first union is full, so later tables are in a second.
OPTIONS_2 = {
    "StablehloScatterOptions=7": (
        "STABLEHLO_SCATTER",
        """indices_are_sorted:bool update_window_dims:[i64] inserted_window_dims:[i64]
        scatter_dims_to_operand_dims:[i64] index_vector_dim:i64 unique_indices:bool
        update_computation_subgraph_index:i32""",
    ),
    "StablehloPadOptions=10": (
        "STABLEHLO_PAD",
        "edge_padding_low:[i64] edge_padding_high:[i64] interior_padding:[i64]",
    ),
    "StablehloReduceWindowOptions=13": (
        "STABLEHLO_REDUCE_WINDOW",
        """window_dimensions:[i64] window_strides:[i64] base_dilations:[i64] window_dilations:[i64] padding:[i64]
        body_subgraph_index:i32""",
    ),
    "StablehloGatherOptions=16": (
        "STABLEHLO_GATHER",
        """offset_dims:[i64] collapsed_slice_dims:[i64] start_index_map:[i64] index_vector_dim:i64 slice_sizes:[i64]
        indices_are_sorted:bool""",
    ),
    "StablehloRngBitGeneratorOptions=19": ("STABLEHLO_RNG_BIT_GENERATOR", "algorithm:RngAlgorithm"),
    "ReduceWindowOptions=20": ("REDUCE_WINDOW", "reduce_function:ReduceWindowFunction"),
    "StableHLOCompositeOptions=21": (
        "STABLEHLO_COMPOSITE",
        """name:str decomposition_subgraph_index:i32 composite_attributes:bytes composite_attributes_format:i8
        version:i32""",
    ),
    "StablehloCaseOptions=23": ("STABLEHLO_CASE", "branch_subgraph_indices:[i32]"),
}

TABLES = {
    "Model": """version:u32 operator_codes:[OperatorCode] subgraphs:[SubGraph] description:str buffers:[Buffer] -
        metadata:[Metadata] signature_defs:[SignatureDef]""",
    "OperatorCode": "deprecated_builtin_code:i8 custom_code:str version:i32=1 builtin_code:i32",
    "SubGraph": "tensors:[Tensor] inputs:[i32] outputs:[i32] operators:[Operator] name:str",
    "Operator": """opcode_index:u32 inputs:[i32] outputs:[i32] builtin_options:BuiltinOptions custom_options:bytes - -
        intermediates:[i32] large_custom_options_offset:u64 large_custom_options_size:u64
        builtin_options_2:BuiltinOptions2""",
    "Tensor": """shape:[i32] type:TensorType buffer:u32 name:str quantization:QuantizationParameters is_variable:bool
        sparsity:SparsityParameters shape_signature:[i32] has_rank:bool -""",
    "QuantizationParameters": """min:<f32> max:<f32> scale:<f32> zero_point:<i64> details:QuantizationDetails
        quantized_dimension:i32""",
    "BlockwiseQuantization": "scales:i32 zero_points:i32 block_size:i32",
    "SparsityParameters": "traversal_order:[i32] block_map:[i32] dim_metadata:[DimensionMetadata]",
    "DimensionMetadata": """format:DimensionType dense_size:i32 array_segments:SparseIndexVector
        array_indices:SparseIndexVector""",
    "Int32Vector": "values:<i32>",
    "Uint16Vector": "values:<u16>",
    "Uint8Vector": "values:<u8>",
    "Buffer": "data:bytes offset:u64 size:u64",
    "Metadata": "name:str buffer:u32",
    "SignatureDef": "inputs:[TensorMap] outputs:[TensorMap] signature_key:str - subgraph_index:u32",
    "TensorMap": "name:str tensor_index:u32",
}
ENUMS = {
    "TensorType": """i8 FLOAT32 FLOAT16 INT32 UINT8 INT64 STRING BOOL INT16 COMPLEX64 INT8 FLOAT64 COMPLEX128 UINT64
        RESOURCE VARIANT UINT32 UINT16 INT4 BFLOAT16""",
    "DimensionType": "i8 DENSE SPARSE_CSR",
    "Padding": "i8 SAME VALID",
    "ActivationFunctionType": "i8 NONE RELU RELU_N1_TO_1 RELU6 TANH SIGN_BIT",
    "LSHProjectionType": "i8 UNKNOWN SPARSE DENSE",
    "FullyConnectedOptionsWeightsFormat": "i8 DEFAULT SHUFFLED4x16INT8",
    "LSTMKernelType": "i8 FULL BASIC",
    "CombinerType": "i8 SUM MEAN SQRTN",
    "MirrorPadMode": "i8 REFLECT SYMMETRIC",
    "RngAlgorithm": "i8 DEFAULT PHILOX THREEFRY",
    "ReduceWindowFunction": "i32 UNSUPPORTED ADD MUL MINIMUM MAXIMUM ALL ANY",
}
UNIONS = {
    "QuantizationDetails": "NONE CustomQuantization",
    "SparseIndexVector": "NONE Int32Vector Uint16Vector Uint8Vector",
}

# What each format appends to the tables, enums and unions above.
TFLITE_EXTRAS = {
    "Tensor": "external_buffer:u32",
    "Model": "external_buffer_groups:[ExternalBufferGroup] external_buffers:[ExternalBuffer]",
    "BlockwiseQuantization": "block_shape:[i32]",
    "FullyConnectedOptions": "quant_spec:bytes",
    "TensorType": "INT2 UINT4 FLOAT8_E4M3FN FLOAT8_E5M2",
    "QuantizationDetails": "BlockwiseQuantization MultiAxisQuantization",
}
CIRCLE_EXTRAS = {
    "Tensor": "compression_type:CompressionType",
    "TensorType": "MXINT8=-7 MXFP4 GGML_Q8_1 GGML_Q8_0 GGML_Q4_1 GGML_Q4_0 UINT4",
    "FullyConnectedOptionsWeightsFormat": "SHUFFLED16x1FLOAT32=127",
    "QuantizationDetails": "MXQuantization BlockwiseQuantization",
}
TFLITE_TABLES = {
    "ExternalBufferGroup": "name:str",
    "ExternalBuffer": "id:u32 group:u32 offset:u64 length:u64 packing:str",
}
CIRCLE_ENUMS = {"RoPEMode": "i32 GPT_NEOX GPT_J", "CompressionType": "i8 NONE HUFFMAN"}


@dataclass(frozen=True)
class Dialect:
    """The schema of TFLite or of Circle.

    `operators` names each builtin code. `options` gives an operator's field of `Operator` and its table.
    """

    name: str
    schema: Schema
    operators: dict[int, str]
    options: dict[str, tuple[str, str]]


@cache
def dialect(name: str) -> Dialect:
    """The dialect "tflite" or "circle"."""
    circle = name == "circle"
    first = OPTIONS | CIRCLE_OPTIONS if circle else OPTIONS
    tables = TABLES | ({} if circle else TFLITE_TABLES)
    enums = ENUMS | (CIRCLE_ENUMS if circle else {})
    unions = UNIONS | {"BuiltinOptions": " ".join(first), "BuiltinOptions2": " ".join(OPTIONS_2)}
    operators = numbered(f"{OPERATORS} {CIRCLE_OPERATORS}" if circle else OPERATORS)
    qualified = {op: f"{'circle' if code < 0 else 'tflite'}.{op}" for code, op in operators.items()}
    options = {}
    for field, union in (("builtin_options", first), ("builtin_options_2", OPTIONS_2)):
        for key, (users, fields) in union.items():
            table = key.partition("=")[0]
            tables[table] = fields
            options.update({qualified[op]: (field, table) for op in users.split()})
    for part in (tables, enums, unions):
        extras = CIRCLE_EXTRAS if circle else TFLITE_EXTRAS
        part.update({key: f"{part[key]} {more}" for key, more in extras.items() if key in part})
    schema = Schema(tables, enums, unions, b"CIR0" if circle else b"TFL3")
    return Dialect(name, schema, {code: qualified[op] for code, op in operators.items()}, options)
