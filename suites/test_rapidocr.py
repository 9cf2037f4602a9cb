"""RapidOCR, unchanged, reads the same text on strop as on ONNX Runtime."""

import json
import subprocess
import sys

from PIL import Image, ImageDraw, ImageFont

LINES = ["The quick brown fox", "jumps over 13 lazy dogs", "Invoice 2048: $71.50"]
SCRIPT = """
import json, sys
from pathlib import Path
if sys.argv[2] == "strop":
    import strop.compat.onnxruntime
    strop.compat.onnxruntime.install(fallback=False)
import rapidocr
folder = Path(rapidocr.__file__).parent / "models"
paths = {f"{task}.model_path": str(next(folder.glob(f"*_{task.lower()}_*.onnx"))) for task in ("Det", "Cls", "Rec")}
engine = rapidocr.RapidOCR(params=paths)
result = engine(sys.argv[1])
sessions = [stage.session.session for stage in (engine.text_det, engine.text_cls, engine.text_rec)]
native = [hasattr(session, "model") and session.model.native for session in sessions]
print(json.dumps({"text": result.txts, "boxes": result.boxes.tolist(), "native": native}))
"""


def test_reads_the_same_text(tmp_path):
    image = Image.new("RGB", (640, 480), "white")
    for row, line in enumerate(LINES):
        ImageDraw.Draw(image).text((30, 60 + 130 * row), line, "black", ImageFont.load_default(44))
    image.save(tmp_path / "page.png")
    theirs, ours = (
        json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path / "page.png", runtime]))
        for runtime in ("onnxruntime", "strop")
    )
    assert ours["text"] == theirs["text"] == LINES
    assert ours["boxes"] == theirs["boxes"]
    assert (ours["native"], theirs["native"]) == ([True] * 3, [False] * 3)
