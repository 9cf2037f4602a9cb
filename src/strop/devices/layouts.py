"""Records that Python fills in and the bridge's code reads, as positions of 64-bit words."""

from enum import IntEnum

# The pool starts with the two functions that generated code calls.
POOL = IntEnum("POOL", "run cancelled workers slots busy", start=0)
FUNCTIONS = (
    "Py_IncRef", "Py_DecRef", "PyList_New", "PyList_SetItem", "PyTuple_GetItem", "PyErr_SetObject",
    "PyErr_CheckSignals", "PyEval_SaveThread", "PyEval_RestoreThread", "PyGILState_Ensure", "PyGILState_Release",
    "PyThread_acquire_lock", "PyThread_release_lock", "PyArray_NewFromDescr",
)  # fmt: skip
API = {name: 8 + i for i, name in enumerate(FUNCTIONS)}
POOL_WORDS = 32  # the pool is followed by a copy that has no workers

SLOT = IntEnum("SLOT", "state task context part lock pool", start=0)
SLOT_WORDS = 16  # two cache lines, since cores fetch them in pairs

# A call is followed by a tensor record for each input, each output, and the arena.
CALL = IntEnum("CALL", "entry weights state dims pool pace arenas inputs tensors ndarray none error problems", start=0)
PACE = IntEnum("PACE", "left alone least pool_ticks alone_ticks", start=0)
TENSOR = IntEnum("TENSOR", "dtype rank shape pinned pinned_bytes", start=0)
TENSOR_WORDS = len(TENSOR)
ARENAS = 64  # spare arenas that a program keeps, one for each thread that has called it at once
