"""Vector maths: one function for each transcendental primitive, under the primitive's name.

Each takes float32 or float64 at any width, calls no library, and is within 4 ULP with or without FMA.
"""

from strop.simd.maths.exponential import cosh, erf, exp, expm1, sigmoid, sinh, tanh
from strop.simd.maths.logarithmic import acosh, asinh, atanh, log, log1p, power
from strop.simd.maths.remainder import rem
from strop.simd.maths.trigonometric import acos, asin, atan, atan2, cos, sin, tan
