"""One generator for each family of primitives, and the choice of its tiles."""
