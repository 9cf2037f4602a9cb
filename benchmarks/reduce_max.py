"""What keeping NaN costs each x86 reduce-max variant: its time at 256 KB over that of its `pminmax` form."""

from __future__ import annotations

import numpy as np
import yaml
from support.catalog import SHARED
from support.measure import arguments, markdown, selected, timed

from strop.simd.targets import runs_here
from strop.storage.memory import aligned_bytes
from strop.tools.microkernels import Microkernel
from strop.tools.text import duration

if __name__ == "__main__":
    args, rows = arguments(__doc__), []
    x = aligned_bytes(256 << 10).view(np.float32)
    np.random.default_rng(0).standard_normal(dtype=np.float32, out=x)
    listed = yaml.safe_load((SHARED / "microkernels/f32-rmax.yaml").read_text())
    for name, kernel in selected(args, {each["name"]: Microkernel(each["name"]) for each in listed}).items():
        if runs_here(kernel.target):
            plain = Microkernel(name.replace(f"_{kernel.target.name}_", f"_{kernel.target.name}_pminmax_"))
            keeping, passing = timed(args, {"keeps": kernel.bind(x), "passes": plain.bind(x)}, 0.2)
            rows.append([name.partition("__")[2], duration(keeping), duration(passing), f"{keeping / passing:.2f}"])
    print(markdown(["Variant", "Keeping NaN", "`pminmax`", "Ratio"], rows))
