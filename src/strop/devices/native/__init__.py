"""The native device: generated code, run in this process."""

from strop.devices.native.program import NativeDevice, NativeProgram

__all__ = ["NativeDevice", "NativeProgram"]
