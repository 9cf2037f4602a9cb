"""Providers, devices and allocators. There is one of each: the CPU's."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import strop
from strop.compat.onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from strop.compat.onnxruntime.tooling import VERSION
from strop.devices.entropy import set_seed

__all__ = [
    "OrtAllocatorType", "OrtArenaCfg", "OrtDevice", "OrtMemType", "OrtMemoryInfo", "create_and_register_allocator",
    "create_and_register_allocator_v2", "disable_telemetry_events", "enable_telemetry_events", "get_all_providers",
    "get_available_providers", "get_build_info", "get_device", "get_ep_devices", "get_version_string",
    "has_collective_ops", "preload_dlls", "print_debug_info", "set_default_logger_callback",
    "set_default_logger_severity", "set_default_logger_verbosity", "set_global_thread_pool_sizes", "set_seed",
]  # fmt: skip

PROVIDER = "CPUExecutionProvider"
ACCELERATORS = [
    "Tensorrt", "CUDA", "MIGraphX", "OpenVINO", "Dnnl", "VitisAI", "QNN", "Nnapi", "VSINPU", "Js", "CoreML", "Dml",
    "Rknpu", "WebNN", "WebGpu", "Xnnpack", "CANN", "Azure",
]  # fmt: skip


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = CPU = -1
    DEFAULT = 0


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str = "Cpu"
    allocator_type: OrtAllocatorType = OrtAllocatorType.ORT_DEVICE_ALLOCATOR
    device_id: int = 0
    mem_type: OrtMemType = OrtMemType.DEFAULT


class OrtArenaCfg:
    def __init__(self, *settings: Any) -> None:
        """A model's arena is as large as its plan says, so there is nothing to set."""


class OrtDevice:
    def __init__(self, *description: Any) -> None:
        """Ignore the description, since the only device is the CPU."""

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        check_cpu(ort_device_name)
        return OrtDevice()

    @staticmethod
    def device_id() -> int:
        return 0

    cpu = default_memory = device_type = device_vendor_id = device_mem_type = device_id


def check_cpu(device_type: str) -> None:
    if device_type != "cpu":
        raise InvalidArgument(f"strop keeps tensors on the 'cpu', not on {device_type!r}")


def get_all_providers() -> list[str]:
    """The providers that ONNX Runtime has names for, against which libraries check their users' spelling."""
    return [*[f"{name}ExecutionProvider" for name in ACCELERATORS], PROVIDER]


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_ep_devices() -> list[Any]:
    """The devices of plug-in providers, of which there are none."""
    return []


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"strop {strop.__version__} in place of ONNX Runtime {VERSION}"


def print_debug_info() -> None:
    print(get_build_info())


def has_collective_ops() -> bool:
    return False


def ignore(*arguments: Any, **options: Any) -> None:
    """Do nothing: strop has no log, telemetry or GPU libraries, and its models share one pool of threads."""


set_default_logger_callback = set_default_logger_severity = set_default_logger_verbosity = ignore
disable_telemetry_events = enable_telemetry_events = preload_dlls = ignore
create_and_register_allocator = create_and_register_allocator_v2 = set_global_thread_pool_sizes = ignore
