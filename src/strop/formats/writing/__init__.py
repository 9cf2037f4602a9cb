"""What the writers share in turning primitives into a format's own operators."""
