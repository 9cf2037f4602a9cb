"""The meaning of each TOSA operator, in its 1.x form. Importing this package registers them."""

from strop.formats.tosa.operators import control, elementwise, layers, movement, scaling
