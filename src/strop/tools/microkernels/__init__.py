"""The microkernel catalogue: the generator of elementwise and reduction kernels, with its parameters as names."""

from strop.tools.microkernels.catalogue import find_kernels
from strop.tools.microkernels.kernel import Microkernel

__all__ = ["Microkernel", "find_kernels"]
