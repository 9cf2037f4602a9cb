"""ONNX Runtime's inner modules, which libraries import from too."""

from strop.compat.onnxruntime.capi import _pybind_state, onnxruntime_inference_collection, onnxruntime_pybind11_state
