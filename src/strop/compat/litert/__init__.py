"""LiteRT's Python interface: `from strop.compat.litert import Interpreter`."""

from strop.compat.litert.interpreter import Interpreter, OpResolverType, SignatureRunner, load_delegate

__all__ = ["Interpreter", "OpResolverType", "SignatureRunner", "load_delegate"]
