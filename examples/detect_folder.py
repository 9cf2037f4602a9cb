"""Run an SSD detector over a folder of photos, and print a line for each object that it finds.

    python examples/detect_folder.py ssd_mobilenet_v1_uint8.tflite photos/

The model ends in TFLite_Detection_PostProcess. Its input scaling and labels come from its metadata.
`strop run MODEL FOLDER` does the same job; this shows how to do it in a program of your own.
"""

import argparse
import sys
from pathlib import Path

import strop
from strop.tools.inputs import InputReader

parser = argparse.ArgumentParser(description="Detect objects in a folder of photos.")
parser.add_argument("model", type=Path)
parser.add_argument("folder", type=Path)
parser.add_argument("--threshold", type=float, default=0.5)
args = parser.parse_args()

model = strop.load(args.model)
labels = dict(enumerate(model.metadata.get("labels", [])))

for photo in sorted(args.folder.iterdir()):
    try:
        boxes, classes, scores, count = (output[0] for output in model.run(*InputReader().read(model, [photo])))
    except (strop.InputError, OSError) as error:
        print(f"skipped: {error}", file=sys.stderr)
        continue
    for (top, left, bottom, right), number, score in zip(boxes, classes.astype(int), scores[: int(count)]):
        if score >= args.threshold:
            place = f"x {left:z.2f} to {right:z.2f}, y {top:z.2f} to {bottom:z.2f}"
            print(f"{photo.name}: {labels.get(number, number)} ({score:.2f}) at {place}")
