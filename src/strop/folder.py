"""A name in pickles of format 2, which `runtime.pickles.migrate` reads."""


class Folder:
    """A model's external data: `places` by name, and the bytes of `files` by place."""
