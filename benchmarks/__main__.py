"""`python benchmarks` runs every benchmark, each in a process of its own."""

import subprocess
import sys
from pathlib import Path

SCRIPTS = (
    "speed",
    "speed --unseen --output build/benchmarks/unseen",
    "precision",
    "single_operators",
    "attention",
    "forms",
    "startup",
    "large_model",
    "overhead",
    "dynamic_shapes",
    "array_ops",
    "microkernels",
    "reduce_max",
    "export_threads",
    "scaling",
    "server",
    "busy_cores",
    "trees",
)

failed = []
for script in SCRIPTS:
    print(f"\n## {script}\n", flush=True)
    name, *options = script.split()
    if subprocess.call([sys.executable, Path(__file__).with_name(f"{name}.py"), *options]):
        failed.append(script)
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
