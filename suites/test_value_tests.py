"""Samsung ONE's 183 value tests, as TFLite and as Circle, on both devices."""

import pytest

from strop.tools.verify.value_tests import read_list


@pytest.mark.parametrize("device", ["reference", "native"])
@pytest.mark.parametrize("suffix", [".tflite", ".circle"])
def test_value_tests(shared, suffix, device):
    tests = [test for test in read_list(shared / "value-tests/test.lst", everything=True) if test.path.suffix == suffix]
    verdicts = [test.run(device=device) for test in tests]
    assert len(verdicts) == 183
    assert [f"{verdict.name}: {verdict.message}" for verdict in verdicts if not verdict.passed] == []
