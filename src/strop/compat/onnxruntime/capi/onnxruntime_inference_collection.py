"""The place where ONNX Runtime defines `InferenceSession`, `IOBinding` and `OrtValue`."""

from strop.compat.onnxruntime.capi.onnxruntime_pybind11_state import __getattr__  # noqa: F401
