"""The scripts in examples/, and `strop run` on real models."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import numpy as np
import pytest
from commands import DIGITS, INT8, SEVEN, strop
from huggingface_hub import hf_hub_download
from scipy.io import wavfile
from support.catalog import MINILM


def command(script, *arguments):
    return [sys.executable, DIGITS.parent / script, *map(str, arguments)]


def example(*arguments):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("model", "sample", "expected"),
    [("mobilenet_v2_224_int8.tflite", "parrot.jpg", "macaw"), ("yamnet_int8.tflite", "yes_1000ms.wav", "Speech")],
)
def test_run_uses_a_models_own_labels(shared, model, sample, expected):
    outcome = strop("run", shared / "models" / model, shared / "models/samples" / sample, "--json")
    assert outcome.json["outputs"][0]["top"][0]["label"] == expected


def test_run_uses_a_models_own_scaling(shared):
    run = ["run", shared / "models/blazeface_short_f16.tflite", shared / "models/samples/cat.jpg"]
    assert strop(*run) == strop(*run, "--mean", 127.5, "--std", 127.5) != strop(*run, "--std", 255)


def test_run_puts_macaw_first(shared):
    model, samples = shared / "models/mobilenet_v2_224_uint8.tflite", shared / "models/samples"
    out = strop("run", model, samples / "parrot.jpg", "--labels", samples / "imagenet_labels.txt").out
    assert out.splitlines()[1].endswith("macaw")


def test_run_names_a_detectors_objects(shared):
    status, out, err = strop("run", shared / "models/ssd_mobilenet_v1_uint8.tflite", shared / "models/samples")
    assert "cat.jpg: cat (0.7" in out and "parrot.jpg: bird (0.8" in out
    assert status == 2 and "other types: .txt" in err and "yes_1000ms.wav" in err


def test_training(tmp_path):
    done = example("digits/train.py", "--steps", 200, "--output", tmp_path)
    accuracies = [float(line.split()[1].strip("%")) for line in done.stdout.splitlines()]
    assert len(accuracies) == 2 and min(accuracies) > 80, done.stderr
    assert strop("verify", tmp_path / INT8.name, "--input", tmp_path / SEVEN.name).status == 0


def test_detector(shared):
    done = example("detect_folder.py", shared / "models/ssd_mobilenet_v1_uint8.tflite", shared / "models/samples")
    assert "cat.jpg: cat" in done.stdout and "parrot.jpg: bird" in done.stdout, done.stderr
    assert done.returncode == 0 and done.stderr.count("skipped") == 2


@pytest.mark.parametrize(("words", "times"), [("okay nah boo", 1), ("what is the weather like", 0)])
def test_wake_word(shared, tmp_path, words, times):
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path := tmp_path / "speech.wav", words], check=True)
    rate, samples = wavfile.read(path)
    wavfile.write(path, rate, np.pad(samples, 2 * rate))
    done = example("wake_word.py", shared / "models/microwakeword_okay_nabu_int8.tflite", path)
    assert (done.returncode, done.stdout.count("wake word at")) == (0, times), done.stderr


def test_embedding_server(big_model):
    def post(body):
        connection = HTTPConnection("127.0.0.1", port, timeout=120)
        connection.request("POST", "/", json.dumps(body))
        response = connection.getresponse()
        return json.load(response) if response.status == 200 else response.status

    sentences = ["A cat sat on the mat.", "The kitten is lying on a rug by the door.", "Interest rates rose."]
    start = command(
        "embedding_server.py", big_model("minilm_f32"), hf_hub_download(MINILM, "tokenizer.json"), "--port", 0
    )
    with subprocess.Popen(start, stdout=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(4) as clients:
        try:
            port = int(server.stdout.readline().rpartition(":")[2])
            together = np.array(post(sentences))
            apart = np.concatenate(list(clients.map(post, [[sentence] for sentence in sentences * 4])))
            assert [post(body) for body in ({}, [], [3])] == [400] * 3
        finally:
            server.terminate()
    np.testing.assert_allclose(apart, np.tile(together, (4, 1)), atol=1e-5)
    assert together[0] @ together[1] > 0.3 > together[0] @ together[2]
