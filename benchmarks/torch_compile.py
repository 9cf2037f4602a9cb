"""`torch.compile` with strop's backend, beside eager PyTorch and Inductor: ms a call, with random weights."""

import argparse
import time
import warnings

import torch
import transformers

from strop.tools.bench.timing import race

MODELS = {
    "ResNet-50": (transformers.ResNetForImageClassification, lambda: torch.randn(1, 3, 224, 224)),
    "ViT-B/16": (transformers.ViTForImageClassification, lambda: torch.randn(1, 3, 224, 224)),
    "BERT-base": (transformers.BertForSequenceClassification, lambda: torch.randint(30000, (1, 128))),
}


def measure(name, backends):
    kind, make_input = MODELS[name]
    model, x = kind(kind.config_class(num_labels=1000)).eval(), make_input()
    expected, calls, first = model(x).logits, {"eager": lambda: model(x)}, {}
    for backend in backends:
        compiled, start = torch.compile(model, backend=backend), time.perf_counter()
        # Freezing is Inductor's fastest setting: weights are constants, as they are for strop.
        with torch._inductor.config.patch(freezing=backend == "inductor"):
            error = (compiled(x).logits - expected).abs().max() / (expected.max() - expected.min())
        assert error < 1e-4, f"{name} on {backend} is off by {error:.1e} of its range"
        calls[backend], first[backend] = lambda compiled=compiled: compiled(x), time.perf_counter() - start
    times = race(calls, rounds=4)
    cells = [f"{times[key] * 1e3:.1f}" + (f" ({first[key]:.0f} s)" if key in first else "") for key in calls]
    print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--backends", nargs="+", default=["inductor", "strop"])
    options = parser.parse_args()
    warnings.filterwarnings("error", "strop leaves")
    torch.set_num_threads(options.threads)
    print("| Model | eager |", " | ".join(f"{backend} (first call)" for backend in options.backends), "|")
    with torch.no_grad():
        for name in options.models:
            measure(name, options.backends)
