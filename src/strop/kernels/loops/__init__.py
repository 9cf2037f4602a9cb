"""Kernels that are plain loop nests: expressions, reductions, scans, scatters and sorts."""
