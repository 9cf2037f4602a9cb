"""The layers of neural networks, composed from primitives."""
