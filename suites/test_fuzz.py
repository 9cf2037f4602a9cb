"""A short run of the fuzzer. `python suites/fuzz.py --count 100000` is the long one."""

import re
import subprocess
import sys
from pathlib import Path


def test_mutated_files_give_a_result_or_a_clear_error(tmp_path):
    command = [sys.executable, Path(__file__).with_name("fuzz.py"), "--count", "1000", "--keep", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    ran = [int(count) for count in re.findall(r"(\d+) ran", done.stdout)]
    assert len(ran) == 5 and min(ran) >= 10, "the mutants of each kind must reach native code"
