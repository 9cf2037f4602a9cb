"""The field tables against the bindings that LiteRT and Circle generate from their schemas."""

import importlib
import inspect
import re

import pytest
from ai_edge_litert import schema_py_generated

from strop.formats.tflite.schema import dialect

# The bindings' names for the struct codes that the tables use.
SCALARS = dict(zip("?bBhHiIqQf", "Bool Int8 Uint8 Int16 Uint16 Int32 Uint32 Int64 Uint64 Float32".split()))  # noqa: SIM905
CIRCLE_NAMES = {"adj_x": "adjoint_lhs", "adj_y": "adjoint_rhs"}
formats = pytest.mark.parametrize("format", ["tflite", "circle"])


def home(format, name):
    return schema_py_generated if format == "tflite" else importlib.import_module(f"circle_schema.v0_10.circle.{name}")


def members(format, name):
    return {key: value for key, value in vars(getattr(home(format, name), name)).items() if not key.startswith("_")}


@formats
def test_fields_have_their_slots_types_and_defaults(format):
    schema = dialect(format).schema
    for table, fields in schema.tables.items():
        for name, type, slot, default in fields:
            camel = (CIRCLE_NAMES.get(name, name) if format == "circle" else name).title().replace("_", "")
            adder = getattr(home(format, table), f"{table}Add{camel}{'Type' if type in schema.unions else ''}")
            kind, place, usual = re.search(r"Prepend(\w+)Slot\((\d+), .*, (.*)\)", inspect.getsource(adder)).groups()
            assert int(place) == slot, (table, name)
            if type in schema.scalars:
                number = members(format, type)[default] if type in schema.enums else default
                assert (kind, float(usual)) == (SCALARS[schema.scalars[type].format[1]], number), (table, name)
            else:
                assert kind == ("Uint8" if type in schema.unions else "UOffsetTRelative"), (table, name)


@formats
def test_vectors_have_their_element_types(format):
    schema = dialect(format).schema
    for table, fields in schema.tables.items():
        for name, type, *_ in fields:
            if code := schema.scalars.get(type[1:-1]):
                reader = getattr(getattr(home(format, table), table), f"{name.title().replace('_', '')}AsNumpy")
                assert f".{SCALARS[code.format[1]]}Flags" in inspect.getsource(reader), (table, name)


@formats
def test_enums_unions_and_operators_have_their_numbers(format):
    own = dialect(format)
    operators = {number: op.partition(".")[2] for number, op in own.operators.items()}
    for name, numbered in (own.schema.enums | own.schema.unions | {"BuiltinOperator": operators}).items():
        theirs = members(format, name)
        assert {member: theirs[member] for member in numbered.values()} == {v: k for k, v in numbered.items()}
        if name not in own.schema.unions:
            assert set(theirs) == set(numbered.values()), name
