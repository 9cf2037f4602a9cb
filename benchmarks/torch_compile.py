"""`torch.compile` with strop's backend, beside eager PyTorch and Inductor, with random weights.

Each contestant compiles in a process of its own with empty caches. They then take turns to be timed. Exits 1 unless
strop is 1.3 times as fast as Inductor in geometric mean and slower on none, with and without freezing; its first call
takes at most half as long; and frozen, it is no slower than the `--baseline`, within 3% for noise.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from statistics import geometric_mean

from support.measure import markdown, markdown_row

MODELS = {"ResNet-50": "ResNetForImage", "ViT-B/16": "ViTForImage", "BERT-base": "BertForSequence"}
CONTESTANTS = {
    "eager": None,
    "Inductor": {"backend": "inductor"},
    "strop": {"backend": "strop"},
    "Inductor, frozen": {"backend": "inductor"},
    "strop, frozen": {"backend": "strop", "options": {"freeze": True}},
    "baseline": {"backend": "strop"},
}
ROUNDS = 4


def serve(name, contestant, threads):
    """Print the seconds of the first call, and then those of a later one for each line that is read."""
    import torch
    import transformers

    from strop.tools.bench.timing import race

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    kind = getattr(transformers, f"{MODELS[name]}Classification")
    model = kind(kind.config_class(num_labels=1000)).eval()
    x = torch.randint(30000, (1, 128)) if name == "BERT-base" else torch.randn(1, 3, 224, 224)
    expected, start = model(x).logits, time.perf_counter()
    compiled = torch.compile(model, **CONTESTANTS[contestant]) if CONTESTANTS[contestant] else model
    error = (compiled(x).logits - expected).abs().max() / (expected.max() - expected.min())
    assert error < 1e-4, f"{name} on {contestant} is off by {error:.1e} of its range"
    print(time.perf_counter() - start, flush=True)
    for _ in sys.stdin:
        print(race({"call": lambda: compiled(x)}, 0.5, 1)["call"], flush=True)


def start(name, contestant, options, folder):
    caches = dict.fromkeys(("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "STROP_CACHE_DIR"), tempfile.mkdtemp(dir=folder))
    environment = os.environ | caches | {"TORCHINDUCTOR_FREEZING": str(int(contestant == "Inductor, frozen"))}
    environment |= {"PYTHONPATH": options.baseline} if contestant == "baseline" else {}
    command = [sys.executable, __file__, name, "--serve", contestant, "--threads", str(options.threads)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)


def measure(name, options):
    """The seconds of each contestant's first call, and of a later one."""
    servers, first, best = {}, {}, dict.fromkeys(options.contestants, float("inf"))
    with tempfile.TemporaryDirectory() as folder:
        for contestant in options.contestants:
            servers[contestant] = start(name, contestant, options, folder)
            first[contestant] = float(servers[contestant].stdout.readline())
        for contestant, server in [*servers.items()] * ROUNDS:
            print(file=server.stdin, flush=True)
            best[contestant] = min(best[contestant], float(server.stdout.readline()))
        for server in servers.values():
            server.communicate()
    cells = [f"{best[each] * 1e3:.1f} ms" + (f" ({first[each]:.1f} s)" if each != "eager" else "") for each in servers]
    print(markdown_row([name, *cells]), flush=True)
    return first, best


def is_ahead(what, rows, ours, theirs, in_mean, on_each):
    if ours not in rows[0] or theirs not in rows[0]:
        return True
    gains = [row[theirs] / row[ours] for row in rows]
    mean = geometric_mean(gains)
    passed = mean >= in_mean and min(gains) >= on_each
    print(f"- {what} of {ours}: {mean:.2f} times as fast as {theirs}, and at least {min(gains):.2f}:", end=" ")
    print("met" if passed else "MISSED")
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--contestants", nargs="+", default=list(CONTESTANTS)[:-1], choices=CONTESTANTS)
    parser.add_argument("--baseline", help="the `src` folder of another version of strop")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.models[0], options.serve, options.threads)
    options.contestants += ["baseline"] if options.baseline else []
    print(markdown(["Model (first call)", *options.contestants], []))
    first, later = zip(*[measure(name, options) for name in options.models])
    print()
    verdicts = [
        is_ahead("A call", later, "strop", "Inductor", 1.3, 1),
        is_ahead("A call", later, "strop, frozen", "Inductor, frozen", 1.3, 1),
        is_ahead("A call", later, "strop, frozen", "baseline", 0.97, 0.97),
        is_ahead("The first call", first, "strop", "Inductor", 2, 2),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
