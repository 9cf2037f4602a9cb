"""Windows' access control lists and affinity masks."""

import ctypes
import os
from importlib import import_module

import pytest
from runtime.models import python

from strop import system

pytestmark = pytest.mark.win32


@pytest.fixture
def windows():
    return import_module("strop.system.windows")


def access_list(windows, text):
    """An access list, from the security descriptor definition language."""
    descriptor, rights, security = ctypes.c_void_p(), ctypes.c_void_p(), windows.security
    assert security.ConvertStringSecurityDescriptorToSecurityDescriptorW(text, 1, ctypes.byref(descriptor), None)
    present, defaulted = ctypes.byref(ctypes.c_int()), ctypes.byref(ctypes.c_int())
    assert security.GetSecurityDescriptorDacl(descriptor, present, ctypes.byref(rights), defaulted)
    return rights


@pytest.mark.parametrize(
    ("text", "writers"),
    [
        ("D:(A;;FA;;;SY)(A;;FR;;;WD)", {"S-1-5-18"}),
        ("D:(A;;0x1301bf;;;AU)", {"S-1-5-11"}),  # what a folder made at the top of a drive inherits
        ("D:(A;;WD;;;BU)(A;;0x4;;;AU)", {"S-1-5-32-545", "S-1-5-11"}),
        ("D:(D;;FA;;;WD)(A;OICIIO;GA;;;AU)", set()),
    ],
)
def test_who_may_write(windows, text, writers):
    assert windows._writers(access_list(windows, text).value) == writers


def test_what_everyone_may_write_is_not_private(windows, tmp_path):
    system.make_private_folder(folder := tmp_path / "a" / "b")
    (file := folder / "file").write_bytes(b"code")
    for path in (folder, file):
        assert system.is_private(path)
        rights = access_list(windows, f"D:(A;;FA;;;WD)(A;;FA;;;{system.user_tag()})")
        assert windows.security.SetNamedSecurityInfoW(str(path), windows.FILE_OBJECT, 4, None, None, rights, None) == 0
        assert not system.is_private(path)
    with open(file, "rb") as opened:
        assert not system.is_trusted(opened.fileno())


def test_the_default_follows_the_affinity_mask():
    script = """
        import ctypes
        from runtime.models import dense
        before = strop.load(dense(1)).options.threads
        assert ctypes.windll.kernel32.SetProcessAffinityMask(ctypes.c_void_p(-1), ctypes.c_size_t(1))
        print(before, strop.load(dense(1)).options.threads)
    """
    assert python(script) == f"{min(os.cpu_count(), 64)} 1"
