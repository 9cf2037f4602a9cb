"""Number formats: quantised integers, fixed point, blocks and narrow floats."""
