"""A name in pickles of format 2, which `runtime.pickles.migrate` reads: it stood for a file's bytes."""

from_bytes = bytes
