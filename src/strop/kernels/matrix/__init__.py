"""Kernels for matrix products and dense convolutions, and the passes that prepare their operands."""
