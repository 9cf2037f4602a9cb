"""What the commands do, callable from Python: reading inputs, verifying and timing."""
