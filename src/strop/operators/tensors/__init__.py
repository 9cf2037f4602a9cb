"""General operations on tensors, composed from primitives."""
