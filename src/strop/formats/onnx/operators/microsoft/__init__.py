"""The `com.microsoft` operators that ONNX Runtime's optimiser and quantiser write."""

from strop.formats.onnx.operators.microsoft import blockwise, fused, qlinear, transformers
