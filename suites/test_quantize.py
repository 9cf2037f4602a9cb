"""`strop quantize` on trained models, and the way from PyTorch to a Cortex-M4."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import quantizers
import torch
from commands import strop as command
from float_networks import decibels as signal_over_error
from float_networks import operators, results
from support import catalog
from tflite_micro.python.tflite_micro import runtime as micro
from torch import nn

import strop
from strop.tools.outputs import real_values, stored_values
from strop.tools.verify import verify

TRAIN = """
import torch
from torch import nn

torch.manual_seed(0)

class Block(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)

net = nn.Sequential(
    nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.BatchNorm2d(8), nn.Hardswish(),
    Block(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.ReLU6(), nn.Conv2d(8, 8, 1)),
    nn.MaxPool2d(2), nn.Conv2d(8, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10),
)
"""


def test_the_manual_takes_pytorch_to_a_cortex_m4(tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs/jobs.md").read_text()
    export, *others = map(shlex.split, re.findall(r"a Cortex-M4\n.*?```sh\n(.*?)```", page, re.S)[0].splitlines())
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(TRAIN)
    os.mkdir("samples")
    *seen, unseen = np.random.default_rng(0).normal(size=(33, 1, 3, 32, 32)).astype(np.float32)
    for i, sample in enumerate(seen):
        np.save(f"samples/{i}.npy", sample)
    subprocess.run([sys.executable, *export[1:]], check=True, capture_output=True)
    assert [command(*line[1:]).status for line in others] == [0, 0]
    assert Path("net.o").read_bytes()[18] == 40  # ELF's number for Arm

    board = strop.load("int8.tflite", target="thumbv7em-none-eabihf:cortex-m4", rounding="micro")
    oracle, x = micro.Interpreter.from_file("int8.tflite"), stored_values(unseen, board.inputs[0])
    oracle.set_input(x, 0)
    oracle.invoke()
    (found,), (wanted,) = board.run(x), strop.load("net.pt2").run(unseen)
    assert found.tolist() == oracle.get_output(0).tolist()
    assert np.linalg.norm(real_values(found, board.outputs[0].quantization) - wanted) < 0.03 * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("layer", "builtin"),
    [
        (nn.Softmax(1), "SOFTMAX"),
        (nn.Hardswish(inplace=True), "HARD_SWISH"),
        (nn.LeakyReLU(0.2), "LEAKY_RELU"),
        (nn.PReLU(init=-0.3), "LEAKY_RELU"),
        (nn.PReLU(4), "PRELU"),
        (nn.GELU("tanh"), "GATHER"),
        (nn.AdaptiveAvgPool2d(1), "MEAN"),
        (nn.ConvTranspose2d(4, 4, 4, 2, 1), "TRANSPOSE_CONV"),
        (nn.ConvTranspose2d(4, 4, 3, 2, 1, 1, bias=False), "TRANSPOSE_CONV"),
        (nn.Upsample(scale_factor=2), "RESIZE_NEAREST_NEIGHBOR"),
        (nn.Upsample(scale_factor=2, mode="bilinear"), "RESIZE_BILINEAR"),
        (nn.Upsample((9, 11), mode="bilinear", align_corners=True), "RESIZE_BILINEAR"),
    ],
    ids=str,
)
def test_pytorch_layers_become_builtins_that_tflite_micro_runs(tmp_path, layer, builtin):
    torch.manual_seed(0)
    net, samples = nn.Sequential(nn.Conv2d(3, 4, 3), layer, nn.Conv2d(4, 2, 1)).eval(), torch.randn(28, 3, 8, 8)
    program, wanted = torch.export.export(net, (samples[:1],)), net(samples[24:]).detach().numpy()
    strop.save(strop.load(program, device="reference"), path := tmp_path / "float.tflite")
    np.testing.assert_allclose(results(path, samples[24:].numpy()), wanted, atol=1e-5)
    strop.quantize(program, path := tmp_path / "int8.tflite", samples[:24], full_integer=True)
    assert builtin in operators(path)
    assert signal_over_error(results(path, samples[24:].numpy(), "micro"), wanted) > 27


# The figures are those of the best peer in benchmarks/quantizers.py.
@pytest.mark.parametrize(("name", "decibels"), [("blazeface", 13.0), ("ultraface", 44.0)])
def test_trained_models_beat_the_peers(shared, tmp_path, name, decibels):
    (model,) = catalog.benchmarks(name)
    path, samples = tmp_path / model.path.name, quantizers.crops(model, "test")
    strop.quantize(model.path, path, quantizers.crops(model, "calibration"))
    wanted, _ = quantizers.results_of(model.path, samples)
    assert quantizers.judge(path, samples, wanted).decibels > decibels + 3
    assert verify(path, [[sample] for sample in samples[:4]]).passed
