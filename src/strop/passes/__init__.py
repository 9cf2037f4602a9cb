"""Small named rewrites from graph to graph."""
