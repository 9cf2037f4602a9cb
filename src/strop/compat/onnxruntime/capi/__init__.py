"""The place where scripts look for ONNX Runtime's exceptions."""

from strop.compat.onnxruntime.capi import onnxruntime_pybind11_state
