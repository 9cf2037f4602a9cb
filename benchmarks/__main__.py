"""Run benchmarks, each in a process of its own, and keep their tables in benchmarks/results."""

import argparse
import subprocess
import sys
from pathlib import Path

from support.measure import cpu_name

HERE = Path(__file__).parent
RELEASE = "c0a2803"
# The script and the options that make each page of results.
USUAL = {
    "models": "speed --seconds 0.5",
    "unseen": "speed --unseen --seconds 0.5 --rounds 5 --output build/benchmarks/unseen",
    **{name: name for name in ("precision", "single_operators", "attention", "forms", "startup", "large_model")},
    **{name: name for name in ("overhead", "dynamic_shapes", "array_ops", "microkernels", "reduce_max")},
    **{name: name for name in ("export_threads", "scaling", "server", "busy_cores", "trees")},
}
WITH_SETUP = {
    "first_load": f"first_load {RELEASE}",
    "decoders": "decoders --rounds 2",
    **{name: name for name in ("gguf_decoders", "conversation", "speech_and_translation", "padding")},
    **{name: name for name in ("encoder_decoders", "torch_compile", "torch_zoo", "web")},
    **{name: name for name in ("quantizers", "weight_quantizers")},
}


def record(name: str, command: str) -> bool:
    """Whether the script succeeded. If not, its page stays as it was."""
    script, *options = command.split()
    done = subprocess.run([sys.executable, HERE / f"{script}.py", *options], stdout=subprocess.PIPE, text=True)
    print(f"\n## {name}\n\n{done.stdout}", flush=True)
    if done.returncode == 0:
        commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=HERE, text=True).strip()
        source = f"`python benchmarks/{' '.join([f'{script}.py', *options])}` at {commit}, on {cpu_name()}."
        (HERE / "results" / f"{name}.md").write_text(f"# {name}\n\n{source}\n\n{done.stdout.strip()}\n")
    return done.returncode == 0


if __name__ == "__main__":
    commands = USUAL | WITH_SETUP
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(commands)}; by default those that need no setup")
    names = parser.parse_args().names or USUAL
    if unknown := [name for name in names if name not in commands]:
        parser.error(f"no benchmark is called {unknown[0]}")
    failed = [name for name in names if not record(name, commands[name])]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
