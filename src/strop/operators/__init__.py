"""What operators mean: primitives with a shape rule and a NumPy meaning, and families composed from them."""

from strop.operators import overloads
