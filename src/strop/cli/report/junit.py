"""Verdicts as the JUnit XML that CI systems read."""

from __future__ import annotations

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from strop.tools.text import printable
from strop.tools.verify import Verdict


def junit_report(verdicts: Sequence[Verdict]) -> bytes:
    errors = sum(verdict.unusable for verdict in verdicts)
    failures = sum(not verdict.passed for verdict in verdicts) - errors
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="strop verify", tests=str(len(verdicts)))
    suite.attrib.update(failures=str(failures), errors=str(errors), time=f"{sum(v.seconds for v in verdicts):.3f}")
    for verdict in verdicts:
        case = SubElement(suite, "testcase", classname="strop.verify", name=printable(verdict.name))
        case.set("time", f"{verdict.seconds:.3f}")
        if not verdict.passed:
            SubElement(case, "error" if verdict.unusable else "failure", message=printable(verdict.message))
    indent(root)
    return tostring(root, "utf-8", xml_declaration=True)
