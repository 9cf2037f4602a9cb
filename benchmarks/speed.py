"""Time the benchmark models against LiteRT, ONNX Runtime and OpenVINO, and write speed.json, .md and .svg."""

from __future__ import annotations

import argparse
import platform
import sys
from importlib.metadata import version
from pathlib import Path

from support.catalog import Benchmark, benchmarks
from support.chart import bar_chart
from support.measure import cpu_name, markdown
from support.unseen import unseen

import strop
from strop.files import write_whole
from strop.tools.bench import FASTEST, RIVALS, Result, bench, mean_ratios
from strop.tools.peers import PEERS
from strop.tools.text import duration, to_json
from strop.tools.verify.layers import arithmetic

Results = dict[int, dict[Benchmark, Result]]  # by thread count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of benchmark models' names, or other models' files")
    parser.add_argument("--unseen", action="store_true", help="time the models of unseen.py instead")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=1, help="for each runtime on each model")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--no-check", dest="check", action="store_false", help="skip the check of outputs")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    args = parser.parse_args()

    results: Results = {threads: {} for threads in args.threads}
    failures = []
    for model in (unseen(*args.names) if args.unseen else chosen(args.names)) or parser.error(
        f"no benchmark model matches {args.names}"
    ):
        try:
            inputs = model.inputs(strop.load(model.path).inputs)
            for threads, found in results.items():
                found[model] = result = bench(
                    model.path, inputs, RIVALS, args.seconds, args.rounds, args.check, threads=threads
                )
                times = ", ".join(f"{name} {duration(seconds)}" for name, seconds in result.seconds.items())
                print(
                    f"{model.name}, {threads} thread(s): {speedup(result)} ({times}); {result.check}", file=sys.stderr
                )
                if result.agrees is False:
                    failures.append(f"{model.name}: {result.check}")
        except strop.StropError as error:
            failures.append(f"{model.name}: {error}")
            print(failures[-1], file=sys.stderr)
    print(write_reports(results, args.output))
    sys.exit("\n".join(["Failed:", *failures]) if failures else 0)


def chosen(names: list[str]) -> list[Benchmark]:
    files = [Path(name) for name in names if Path(name).is_file()]
    parts = [name for name in names if not Path(name).is_file()]
    others = [Benchmark(file.stem, arithmetic(strop.load(file).graph) != "float", file) for file in files]
    return others + (benchmarks(*parts) if parts or not names else [])


def write_reports(results: Results, folder: Path) -> str:
    machine = describe_machine()
    tables = [summary_table(results), *(model_table(threads, found) for threads, found in results.items())]
    text = "\n\n".join([*tables, ", ".join(f"{name} {value}" for name, value in machine.items())]) + "\n"
    rows = [
        result.as_dict() | {"model": model.name, "quantized": model.quantized}
        for found in results.values()
        for model, result in found.items()
    ]
    threads = min(results)
    bars = [
        (model.name, result.ratios[FASTEST], "quantised" if model.quantized else "float")
        for model, result in results[threads].items()
        if result.ratios
    ]
    folder.mkdir(parents=True, exist_ok=True)
    write_whole(folder / "speed.json", to_json({"machine": machine, "results": rows}))
    write_whole(folder / "speed.md", text)
    write_whole(folder / "speed.svg", bar_chart(f"strop's speed over the fastest peer, on {threads} thread(s)", bars))
    return text


def summary_table(results: Results) -> str:
    def mean(found: dict[Benchmark, Result], kinds: set[bool]) -> str:
        group = [result for model, result in found.items() if model.quantized in kinds and result.ratios]
        return f"{mean_ratios(group)[FASTEST]:.2f}x ({len(group)})" if group else "-"

    def worst(found: dict[Benchmark, Result]) -> str:
        ratios = [(result.ratios[FASTEST], model.name) for model, result in found.items() if result.ratios]
        return "{:.2f}x ({})".format(*min(ratios)) if ratios else "-"

    rows = [
        [threads, mean(found, {True}), mean(found, {False}), mean(found, {True, False}), worst(found)]
        for threads, found in results.items()
    ]
    return markdown(["Threads", "Quantised models", "Float models", "All models", "Worst model"], rows)


def model_table(threads: int, found: dict[Benchmark, Result]) -> str:
    runtimes = ["strop", *RIVALS]
    rows = [
        [
            f"{model.name} (outputs disagree)" if result.agrees is False else model.name,
            *(duration(result.seconds[name]) if name in result.seconds else "-" for name in runtimes),
            speedup(result),
        ]
        for model, result in found.items()
    ]
    return markdown([f"Model, on {threads} thread(s)", *runtimes, "Over the fastest"], rows)


def speedup(result: Result) -> str:
    return f"{result.ratios[FASTEST]:.2f}x" if result.ratios else "-"


def describe_machine() -> dict[str, str]:
    packages = ["strop", "llvmlite", *(PEERS[name].package.split()[0] for name in RIVALS)]
    machine = {"CPU": cpu_name(), "Python": platform.python_version()}
    return machine | {package: version(package) for package in packages}


if __name__ == "__main__":
    main()
