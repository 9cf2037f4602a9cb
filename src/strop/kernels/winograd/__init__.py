"""Kernels for the transforms around a Winograd convolution's matrix products."""
