"""Libraries as their users call them. `python library_scripts.py RUNTIME FOLDER NAME...` pickles what each gives."""

import pickle
import sys
from pathlib import Path

import numpy as np

runtime, folder, names = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
if runtime == "strop":
    import strop.compat.litert
    import strop.compat.onnxruntime

    strop.compat.onnxruntime.install(fallback=False)
    strop.compat.litert.install(fallback=False)
else:
    import ai_edge_litert.interpreter

    # tflite_runtime is LiteRT's old name, and its last release does not work with NumPy 2.
    sys.modules.update({"tflite_runtime": ai_edge_litert, "tflite_runtime.interpreter": ai_edge_litert.interpreter})

IDS = [[5, 9, 17, 4, 30, 8], [7, 7, 21, 3, 12, 40]]
GENERATING = {"max_new_tokens": 6, "min_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}


def with_optimum(kind, name, use):
    import optimum.onnxruntime

    load = getattr(optimum.onnxruntime, kind).from_pretrained
    return [use(load(folder / name, use_io_binding=binding)) for binding in (False, True)]


def text():
    import torch

    return {"input_ids": torch.tensor(IDS), "attention_mask": torch.ones(2, 6, dtype=torch.int64)}


def generated(model, inputs):
    outputs = [model.generate(**inputs, num_beams=beams, **GENERATING) for beams in (1, 2)]
    return [[output.sequences.numpy(), np.stack(output.logits)] for output in outputs]


def classification():
    return with_optimum("ORTModelForSequenceClassification", "classifier", lambda model: model(**text()).logits.numpy())


def causal_lm():
    return with_optimum("ORTModelForCausalLM", "llama", lambda model: generated(model, text()))


def seq2seq():
    return with_optimum("ORTModelForSeq2SeqLM", "t5", lambda model: generated(model, text()))


def speech():
    import torch

    features = {"input_features": torch.sin(torch.arange(8 * 3000.0) ** 1.1).reshape(1, 8, 3000)}
    return with_optimum("ORTModelForSpeechSeq2Seq", "whisper", lambda model: generated(model, features))


def sentences():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder / "encoder"), backend="onnx").encode(["w1 w2 w3", "w9 w8 w7 w6 w5", "w4"])


def onnx_program():
    import torch

    class Layer(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh(), x.to(torch.bfloat16)

    torch.manual_seed(0)
    x = torch.randn(3, 8)
    return [each.float().numpy() for each in torch.onnx.export(Layer(8, 4).eval(), (x,), verbose=False)(x)]


def nudenet():
    from nudenet import NudeDetector

    found = NudeDetector().detect(str(folder / "portrait.jpg"))
    assert found
    return [[each["class"], np.array(each["box"]), np.array([0, each["score"]])] for each in found]


def birdnet():
    from birdnetlib import RecordingBuffer
    from birdnetlib.analyzer import Analyzer

    time = np.arange(3 * 48000) / 48000
    song = np.sin(2 * np.pi * np.where(time % 1.5 < 0.4, 4000, 3400) * time) * (time % 0.5 < 0.4) * (time % 1.5 < 1)
    song += np.random.default_rng(0).normal(0, 0.02, time.shape)
    analyzer = Analyzer()
    recording = RecordingBuffer(analyzer, song.astype(np.float32), 48000, lat=42.5, lon=-76.5, week_48=18)
    recording.analyze()
    assert analyzer.custom_species_list  # which a second model gives for the place and the week
    scores = np.log(analyzer.predict(recording.chunks[0]))
    return [sorted(analyzer.custom_species_list), [each["label"] for each in recording.detections], scores]


for name in names:
    if runtime == "strop":
        runs, run = [], strop.Model.run
        strop.Model.run = lambda *given, runs=runs, run=run, **options: runs.append(1) or run(*given, **options)
    (folder / f"{name}.{runtime}").write_bytes(pickle.dumps(globals()[name]()))
    if runtime == "strop":
        strop.Model.run = run
        assert runs, f"{name} did not run on strop"
