"""A device of your own: part of a model runs on it, and strop compiles the rest.

This one computes with NumPy. A real one would build a program for its hardware in `compile`.
"""

import numpy as np

import strop
import strop.devices

MODEL = b"""
func.func @main(%x: tensor<2x3xf32>) -> tensor<2x1xf32> {
  %squares = tosa.mul %x, %x : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  %squashed = tosa.tanh %squares : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %residual = tosa.add %squashed, %x : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  %sums = tosa.reduce_sum %residual {axis = 1 : i32} : (tensor<2x3xf32>) -> tensor<2x1xf32>
  return %sums : tensor<2x1xf32>
}
"""
FUNCTIONS = {"tosa.add": np.add, "tosa.tanh": np.tanh, "tflite.TANH": np.tanh, "onnx.Tanh": np.tanh}


class VectorUnit:
    name = "vector"
    priority = 10  # above strop's own device, which has 0

    def takes(self, node):
        """Nodes are as the file has them: its operator names, attributes and types."""
        return node.op in FUNCTIONS and not any(value.quantization for value in node.inputs)

    def compile(self, region):
        """Called once for each region. The result is called once for each run."""
        print(f"compiling {[node.op for node in region.nodes]} for the vector unit")
        constants = {value: value.data for value in region.values() if value.data is not None}

        def run(*inputs):
            arrays = constants | dict(zip(region.inputs, inputs))
            for node in region.nodes:
                arrays[node.output] = FUNCTIONS[node.op](*[arrays[value] for value in node.inputs])
            return [arrays[value] for value in region.outputs]

        return run


if __name__ == "__main__":
    x = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)
    (expected,) = strop.load(MODEL).run(x)

    strop.devices.register(VectorUnit())
    for pin in ({}, {"tosa.add": "native"}):
        (result,) = strop.load(MODEL, pin=pin).run(x)
        np.testing.assert_allclose(result, expected, rtol=1e-5)
    print("the results agree:", result.ravel())
