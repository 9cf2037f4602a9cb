"""The kinds of symbol. A symbol's name is a string, and the class of that string says who gives the symbol its value.

A plain `str` is an open axis of an input. The others' names begin with "#", only so that no file can spell them.
"""


class DataName(str):
    """A size that a run finds, such as the count of `NonZero`. Python reads it between two regions."""

    __slots__ = ()


class InnerName(str):
    """A size that generated code finds and uses within one region. See `ir.inner`."""

    __slots__ = ()


class LocalName(str):
    """A number that only the code generator knows of: a loop's counter, or a place in the arena."""

    __slots__ = ()
