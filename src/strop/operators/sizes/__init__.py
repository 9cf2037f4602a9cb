"""Arithmetic on shapes, followed as expressions of symbols while a graph is built."""
