"""Fusion across layers, which run together over a few rows at a time."""
