"""Turns float models into quantised ones. Importing this package, or `blocks`, loads nothing but NumPy."""
