"""Kernels for ensembles of decision trees."""
