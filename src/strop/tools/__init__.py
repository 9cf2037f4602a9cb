"""What the commands do, callable from Python: reading inputs, verifying, timing, profiling and reporting."""
