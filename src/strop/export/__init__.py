"""Models as code for devices that have no Python: `strop.compile`."""

from strop.export.build import Export, compile

__all__ = ["Export", "compile"]
