"""The name under which pickles of format 2 look for a model's bytes."""

from strop.storage.blobs import from_bytes

__all__ = ["from_bytes"]
