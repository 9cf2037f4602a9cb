"""What runs a region of a graph, behind one protocol."""
