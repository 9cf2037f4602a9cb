"""Every public name of ONNX Runtime and of LiteRT is strop's too, or the manual says that it is not."""

import importlib
import inspect
import re
from fnmatch import fnmatch
from pathlib import Path

import pytest

MANUAL = (Path(__file__).parents[1] / "docs/drop-ins.md").read_text()
ABSENT = [
    name
    for part in re.findall(r"### What is absent\n(.*?)\n#", MANUAL + "\n#", re.S)
    for name in re.findall(r"`(.+?)`", part)
]
LITERT = ["interpreter", "compiled_model", "tensor_buffer", "environment", "options"]
PAIRS = [("onnxruntime", "strop.compat.onnxruntime"), *[(f"ai_edge_litert.{n}", "strop.compat.litert") for n in LITERT]]


def public(owner):
    members = {name: getattr(owner, name) for name in dir(owner) if not name.startswith("_")}
    members = getattr(owner, "__members__", members)
    foreign = ("typing", "builtins")
    return {
        name: member
        for name, member in members.items()
        if not (inspect.ismodule(member) or getattr(member, "__module__", None) in foreign)
    }


def parameters(function):
    return [
        each.name for each in inspect.signature(function).parameters.values() if each.kind == each.POSITIONAL_OR_KEYWORD
    ]


def differences(theirs, ours, prefix=""):
    for name, member in public(theirs).items():
        if any(fnmatch(prefix + name, pattern) for pattern in ABSENT):
            continue
        if not (hasattr(ours, name) or name in getattr(ours, "__dataclass_fields__", ())):
            yield prefix + name
        elif inspect.isclass(member):
            yield from differences(member, getattr(ours, name), f"{name}.")
        elif hasattr(theirs, "__members__"):
            if int(member.value) != getattr(ours, name).value:
                yield prefix + name
        elif inspect.isfunction(inspect.unwrap(getattr(member, "__func__", member))):
            own = getattr(ours, name)
            if not inspect.getfullargspec(own).varkw and set(parameters(member)) - {*parameters(own), "self"}:
                yield f"{prefix}{name}({', '.join(parameters(member))})"


@pytest.mark.parametrize(("theirs", "ours"), PAIRS)
def test_no_difference_is_unlisted(theirs, ours):
    assert list(differences(importlib.import_module(theirs), importlib.import_module(ours))) == []
