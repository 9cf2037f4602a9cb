"""The name under which pickles of format 2 look for a model's external data."""

from strop.storage.external import Folder

__all__ = ["Folder"]
