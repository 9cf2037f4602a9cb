"""The cost of a call on a tiny one-operator model, through each interface and its original."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from ai_edge_litert import interpreter as litert
from support.measure import arguments, markdown, timed
from support.operator_cases import onnx_case, tflite_case

import strop
from strop.compat.litert import Interpreter
from strop.compat.onnxruntime import InferenceSession
from strop.tools.text import duration


def interpreter_call(interpreter: Any, x: np.ndarray) -> Callable[[], object]:
    interpreter.allocate_tensors()
    source, result = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]

    def call() -> object:
        interpreter.set_tensor(source, x)
        interpreter.invoke()
        return interpreter.get_tensor(result)

    return call


if __name__ == "__main__":
    import onnxruntime  # once `measure` has switched its telemetry off

    x = np.ones((1, 2, 2, 2), np.float32)
    tflite, onnx = tflite_case("sigmoid", "float32", 2, 2), onnx_case("transpose", 2, 2)
    from_tflite, from_onnx = strop.load(tflite), strop.load(onnx)
    ours, theirs = InferenceSession(onnx), onnxruntime.InferenceSession(onnx)
    contestants = {
        "Model.run, on a TFLite model": lambda: from_tflite.run(x),
        "strop's Interpreter: set_tensor, invoke, get_tensor": interpreter_call(Interpreter(model_content=tflite), x),
        "LiteRT's Interpreter": interpreter_call(litert.Interpreter(model_content=tflite), x),
        "Model.run, on an ONNX model": lambda: from_onnx.run(x),
        "strop's InferenceSession.run": lambda: ours.run(None, {"x": x}),
        "ONNX Runtime's InferenceSession.run": lambda: theirs.run(None, {"x": x}),
    }
    print(markdown(["Interface", "A call"], zip(contestants, map(duration, timed(arguments(__doc__), contestants)))))
