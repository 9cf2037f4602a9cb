"""A region of primitives to object code and packed weights."""
