"""The `ai.onnx.ml` domain. Where ONNX leaves a corner open, these follow ONNX Runtime.

Lists of numbers arrive as arrays, since a forest has millions.
"""

from strop.formats.onnx.operators.ml import features, linear, maps, trees
