"""Windows: the processor, the protection of pages, and private files."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import sys
import weakref
from ctypes import byref, c_size_t, c_ulong, c_void_p, c_wchar_p
from pathlib import Path
from typing import Any

assert sys.platform == "win32"
import msvcrt  # noqa: E402

kernel, security = (ctypes.WinDLL(name, use_last_error=True) for name in ("kernel32", "advapi32"))
kernel.VirtualAlloc.restype = c_void_p
THIS_PROCESS = c_void_p(-1)
ARM_FEATURES = {"dotprod": 43, "i8mm": 66, "fullfp16": 67, "bf16": 68}  # the numbers of PF_ARM_*
NO_ACCESS, READ_WRITE, READ_EXECUTE = 0x01, 0x04, 0x20
RESERVE_AND_COMMIT, RELEASE = 0x3000, 0x8000
CORE, CACHE, INSTRUCTION_CACHE = 0, 2, 1
PROCESSOR_RECORD = struct.Struct("<Qi4xB3xIi4x")  # mask, relation, and a cache's level, size and type
ADMINISTRATORS = {"S-1-5-18", "S-1-5-32-544"}  # the system itself, and the group
OWNERS = {"S-1-3-0", "S-1-3-4"}  # these stand for whoever owns the file
WRITING = 0x500D0156  # all, write, the owner, the rights, delete, attributes, children, append, data
FILE_OBJECT, OWNER_AND_RIGHTS, TOKEN_QUERY, TOKEN_USER = 1, 5, 8, 1
ALLOWED, DENIED, INHERIT_ONLY = 0, 1, 0x08


def _check(result: Any) -> Any:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def usable_cores() -> int:
    """The cores in the affinity mask. That is empty for a process that runs in several groups of 64 cores."""
    own, whole = c_size_t(), c_size_t()
    _check(kernel.GetProcessAffinityMask(THIS_PROCESS, byref(own), byref(whole)))
    return own.value.bit_count() or os.cpu_count() or 1


def arm_features() -> set[str]:
    return {name for name, number in ARM_FEATURES.items() if kernel.IsProcessorFeaturePresent(number)}


def cache_sizes() -> dict[int, int]:
    size = c_ulong()
    kernel.GetLogicalProcessorInformation(None, byref(size))
    _check(kernel.GetLogicalProcessorInformation(buffer := ctypes.create_string_buffer(size.value), byref(size)))
    records = list(PROCESSOR_RECORD.iter_unpack(buffer.raw))
    cores = [mask for mask, relation, *_ in records if relation == CORE]
    return {
        level: nbytes // max(sum(bool(core & mask) for core in cores), 1)
        for mask, relation, level, nbytes, kind in records
        if relation == CACHE and kind != INSTRUCTION_CACHE and mask & 1
    }


def boot_id() -> str:
    """Empty, since no name for this boot is read here."""
    return ""


def watch_writes(descriptor: int) -> bool:
    """False: Windows has no time of change that a program cannot set."""
    return False


class CodePages:
    def __init__(self, code: bytes) -> None:
        self.address = _check(kernel.VirtualAlloc(None, c_size_t(len(code)), RESERVE_AND_COMMIT, READ_WRITE))
        weakref.finalize(self, kernel.VirtualFree, c_void_p(self.address), c_size_t(0), RELEASE).atexit = False
        ctypes.memmove(self.address, code, len(code))
        _protect(self.address, len(code), READ_EXECUTE)
        _check(kernel.FlushInstructionCache(THIS_PROCESS, c_void_p(self.address), c_size_t(len(code))))


def forbid_access(address: int, size: int) -> None:
    _protect(address, size, NO_ACCESS)


def _protect(address: int, size: int, access: int) -> None:
    _check(kernel.VirtualProtect(c_void_p(address), c_size_t(size), access, byref(c_ulong())))


def yield_function() -> Any:
    return kernel.SwitchToThread


@functools.cache
def user_tag() -> str:
    """The user's security identifier."""
    token, user = c_void_p(), (c_void_p * 32)()
    _check(security.OpenProcessToken(THIS_PROCESS, TOKEN_QUERY, byref(token)))
    try:
        _check(security.GetTokenInformation(token, TOKEN_USER, user, ctypes.sizeof(user), byref(c_ulong())))
    finally:
        kernel.CloseHandle(token)
    return _identifier(user[0])


def make_private_folder(path: Path, readable: bool = False) -> None:
    """Make a folder that inherits no rights from its parent, and passes its own on."""
    if path.is_dir():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    rights = "D:P" + "".join(f"(A;OICI;FA;;;{who})" for who in sorted({user_tag(), *ADMINISTRATORS}))
    if readable:
        rights += "(A;OICI;FRFX;;;WD)"
    descriptor = c_void_p()
    _check(security.ConvertStringSecurityDescriptorToSecurityDescriptorW(rights, 1, byref(descriptor), None))
    try:
        attributes = (c_void_p * 3)(24, descriptor, 0)  # its size, the descriptor, and no inheriting of handles
        _check(kernel.CreateDirectoryW(str(path), attributes))
    except FileExistsError:
        pass
    finally:
        kernel.LocalFree(descriptor)


def is_private(file: Path | int) -> bool:
    """Whether this user alone can have written the folder or the open file.

    Administrators count as the user: they own what an elevated process makes, and can take any file.
    """
    if not isinstance(file, int) and os.lstat(file).st_reparse_tag & 0x20000000:  # a link or a junction
        return False
    owner, rights, descriptor = c_void_p(), c_void_p(), c_void_p()
    results = (FILE_OBJECT, OWNER_AND_RIGHTS, byref(owner), None, byref(rights), None, byref(descriptor))
    if isinstance(file, int):
        error = security.GetSecurityInfo(c_void_p(msvcrt.get_osfhandle(file)), *results)
    else:
        error = security.GetNamedSecurityInfoW(str(file), *results)
    if error:
        raise ctypes.WinError(error)
    try:
        if not owner.value or not rights.value:  # no list of rights means that everyone has them all
            return False
        return {_identifier(owner.value), *_writers(rights.value)} <= {user_tag(), *ADMINISTRATORS, *OWNERS}
    finally:
        kernel.LocalFree(descriptor)


is_trusted = is_private


def _writers(rights: int) -> set[str]:
    """The users whom an access control list lets write. An entry of an unknown kind might let anyone."""
    writers, entry = set(), rights + 8
    for _ in range(ctypes.c_uint16.from_address(rights + 4).value):
        kind, flags, size, mask = struct.unpack("<BBHI", ctypes.string_at(entry, 8))
        if kind != DENIED and mask & WRITING and not flags & INHERIT_ONLY:
            writers.add(_identifier(entry + 8) if kind == ALLOWED else "anyone")
        entry += size
    return writers


def _identifier(address: int) -> str:
    text = c_wchar_p()
    _check(security.ConvertSidToStringSidW(c_void_p(address), byref(text)))
    try:
        return text.value or ""
    finally:
        kernel.LocalFree(text)
