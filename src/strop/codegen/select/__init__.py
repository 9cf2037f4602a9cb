"""The choice of a kernel for each node of a region."""
