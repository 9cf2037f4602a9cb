"""`host_results.py FILE STRIDE MODEL...`: run each STRIDEth value test and the models, and store what they give."""

import sys
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
from support import catalog

import strop
from strop.tools.verify.value_tests import ValueTest, read_list

LENGTHS = (1, 7, 64, 130)


def value_tests(stride, results):
    """The outputs are caught on their way to the comparison."""

    class Recorded(ValueTest):
        def _difference(self, name, actual, expected):
            results[f"{self.path.stem} {name}"] = actual
            return super()._difference(name, actual, expected)

    listed = read_list(catalog.SHARED / "value-tests/test.lst", everything=True)
    for test in [test for test in listed if test.path.suffix == ".tflite"][::stride]:
        verdict = Recorded(test.path, test.notes).run()
        assert verdict.passed, verdict


def run_model(benchmark, results):
    model = strop.load(benchmark.path, threads=2)
    calls = [benchmark.inputs(model.inputs)]
    if "minilm" in benchmark.name:
        calls = [[np.resize(array, (1, length)) for array in calls[0]] for length in LENGTHS]
    for call, inputs in enumerate(calls):
        results |= {f"{benchmark.name} {call} {i}": output for i, output in enumerate(model.run(*inputs))}


if __name__ == "__main__":
    file, stride, *names = sys.argv[1:]
    results = {}
    value_tests(int(stride), results)
    for benchmark in catalog.benchmarks(*names):
        run_model(benchmark, results)
    np.savez(file, **results)
