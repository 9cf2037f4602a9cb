"""Stream a WAV file through a microWakeWord model, 30 ms at a time, and print when the word is heard.

    pip install pymicro-features  # the audio front end that these models are trained on
    python examples/wake_word.py okay_nabu.tflite recording.wav

The model remembers earlier audio in its own variables, so each call takes only the newest features.
"""

import argparse
from collections import deque
from pathlib import Path

import numpy as np
from pymicro_features import MicroFrontend

import strop
from strop.tools.audio import read_wav
from strop.tools.outputs import real_values, stored_values

RATE, STEP = 16000, 160  # the front end gives a row of features for each 10 ms

parser = argparse.ArgumentParser(description="Listen for a wake word in a recording.")
parser.add_argument("model", type=Path)
parser.add_argument("recording", type=Path)
parser.add_argument("--threshold", type=float, default=0.85)
args = parser.parse_args()

model = strop.load(args.model, rounding="micro")  # the integers that a microcontroller would compute
(features,), (probability,) = model.inputs, model.outputs
samples = np.int16(np.clip(read_wav(args.recording, RATE), -1, 1) * 32767)
frontend, rows, recent, heard = MicroFrontend(), [], deque([0.0] * 5, maxlen=5), False

for end in range(STEP, len(samples) + 1, STEP):
    if row := frontend.process_samples(samples[end - STEP : end].tobytes()).features:
        rows.append(row)
    if len(rows) == features.shape[1]:
        (output,) = model.run(stored_values(np.array([rows]), features))
        rows.clear()
        recent.append(real_values(output, probability.quantization).item())
        if np.mean(recent) >= args.threshold and not heard:
            print(f"wake word at {end / RATE:.2f} s")
        heard = np.mean(recent) >= args.threshold
