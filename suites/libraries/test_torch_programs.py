"""`strop.load` of exported programs and `.pt2` files, against eager PyTorch."""

import io
import json
import pickle
import random
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch_networks import TRANSFORMERS, agree, small

import strop


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def export(model, x, axes=None, strict=False):
    model = model if isinstance(model, nn.Module) else Function(model)
    return torch.export.export(model, (x,), dynamic_shapes=axes and (axes,), strict=strict)


def saved(program):
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


def results(model, *inputs):
    return [torch.from_numpy(each) for each in model.run(*inputs)]


def edited(data, member, change):
    """The archive, compressed, with one member changed."""
    with (
        zipfile.ZipFile(io.BytesIO(data)) as old,
        zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(member) else old.read(name))
    return file.getvalue()


@pytest.mark.parametrize("make", TRANSFORMERS)
def test_a_file_runs_without_pytorch(make, tmp_path):
    model, inputs = make()
    torch.export.save(torch.export.export(model, (), inputs), tmp_path / "model.pt2")
    np.savez(tmp_path / "inputs.npz", **inputs)
    script = (
        "import sys; sys.modules['torch'] = None; import numpy, strop\n"
        "numpy.save('result.npy', strop.load('model.pt2').run(dict(numpy.load('inputs.npz')))[0])"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    agree(torch.from_numpy(np.load(tmp_path / "result.npy")), model(**inputs).logits)


def test_programs_files_and_pickles_take_any_size():
    model, x, more = small(), torch.randn(2, 3, 9, 9), torch.randn(1, 3, 12, 9)
    program, expected = export(model, x, {0: Dim("batch"), 2: Dim.AUTO}), model(more)
    loaded = [strop.load(each) for each in (program, program.run_decompositions(), saved(program))]
    model[0].weight.zero_()
    for each in (*loaded, pickle.loads(pickle.dumps(loaded[0]))):
        agree(results(each, more)[0], expected)
        assert each.native


def test_onnx_objects_load():
    model, x = small(), torch.randn(2, 3, 9, 9)
    program = torch.onnx.export(export(model, x), verbose=False)
    for each in (program, program.model_proto):
        agree(results(strop.load(each), x)[0], model(x))


def writes(x):
    y = x * 1
    row, flat, copied = y[1], y.view(-1), y.t().reshape(-1)
    y[:, 0] = float("-inf")
    row += 2
    flat[::5].zero_()
    y.t().contiguous().neg_(), y.contiguous().mul_(3), y.to(torch.float32).add_(1), y.double().neg_()
    y.chunk(2)[0].pow_(2), y.swapaxes(0, 1)[2].clamp_(max=0), copied.neg_()
    torch.einsum("ij->ji", y)[0].add_(1), torch.einsum("ij->j", y).add_(1)
    return y, row, copied


def controls(x):
    def halve(i, y):
        return i + 1, y / 2

    y = torch.cond(x.sum() > 0, lambda a: a.sin(), lambda a: a * a.shape[0], (x,))
    return torch._higher_order_ops.while_loop(lambda i, y: y.abs().max() > 0.1, halve, (torch.tensor(0), y))


def in_blocks(x):
    with torch.autocast("cpu", enabled=False):
        y = x.exp()
    return y + 1


def images(x):
    x = x[None, None]
    sizes = [{"scale_factor": 2}, {"scale_factor": 0.7}, {"size": (5, 11)}]
    ways = [{"mode": each} for each in ("nearest", "nearest-exact", "bilinear", "bicubic")]
    ways += [{"mode": "bilinear", "align_corners": True}, {"mode": "bicubic", "antialias": True}]
    return [F.interpolate(x, **size, **way) for size in sizes for way in ways]


@pytest.mark.parametrize(
    "function",
    [
        writes,
        controls,
        in_blocks,
        images,
        lambda x: [x[x > 0], x.new_ones(x.shape[0] // 2 + 1).cumsum(0)],
        lambda x: [torch.einsum("ij,kj->ik", x, x), F.normalize(x).std(0), torch.tensor_split(x, 2)[1]],
        lambda x: [torch.linalg.matrix_exp(x[:4, :4] / 4) + 1],
        nn.Sequential(nn.LSTM(6, 5, 2, bidirectional=True, proj_size=3)),
        nn.GRU(6, 5, 2, bias=False),
        nn.TransformerEncoderLayer(6, 2, 8).eval(),
    ],
)
def test_a_program_follows_pytorch(function):
    recurrent = isinstance(function, nn.Sequential | nn.GRU)  # PyTorch exports these for one length
    program = export(function, torch.randn(8, 6), None if recurrent else {0: Dim.AUTO})
    for model in (strop.load(program), strop.load(saved(program))):
        for rows in (8, 8) if recurrent else (8, 10, 14):
            x = torch.randn(rows, 6)
            torch.testing.assert_close(
                results(model, x), torch.utils._pytree.tree_leaves(function(x)), atol=1e-4, rtol=0
            )


@pytest.mark.parametrize("shape", [(9,), (9, 9), (200, 9), (3, 4, 9)])
def test_a_factor_that_leaves_a_size_the_same_or_doubles_it(shape):
    linear = ("linear", "bilinear", "trilinear")[len(shape) - 1]
    modes = ["nearest", "nearest-exact", linear, *(["bicubic"] if len(shape) == 2 else [])]

    def resized(x):
        return [F.interpolate(x, scale_factor=factor, mode=mode) for factor in (1.09, 2.09) for mode in modes]

    x = torch.randn(1, 2, *shape)
    torch.testing.assert_close(results(strop.load(export(resized, x)), x), resized(x), atol=2e-4, rtol=0)


def test_a_spectrogram():
    def spectrogram(x):
        return torch.stft(x, 16, window=torch.hann_window(16), return_complex=True).abs()

    x = torch.randn(2, 100)
    torch.testing.assert_close(results(strop.load(saved(export(spectrogram, x))), x), [spectrogram(x)])


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))

    def forward(self, x):
        self.total[1:] += x[1:]
        return self.total * 2


@pytest.mark.parametrize("prepare", [saved, lambda program: program.run_decompositions()])
def test_a_buffer_that_changes_is_state(prepare):
    model, twin = strop.load(prepare(export(Counter(), torch.zeros(3)))), Counter()
    for x in torch.randn(3, 3):
        torch.testing.assert_close(results(model, x), [twin(x)])
    model.reset()
    torch.testing.assert_close(results(model, x), [Counter()(x)])


@pytest.mark.parametrize(
    ("function", "axis", "good", "bad"),
    [
        (torch.relu, Dim("n", min=4, max=10), [4, 10], [3, 11]),
        (torch.relu, 2 * Dim("n") + 2, [6, 12], [7]),
        (lambda x: x + 1 if x.shape[0] % 4 == 0 else x - 1, Dim.AUTO, [4, 12], [6, 9]),
    ],
)
@pytest.mark.parametrize("strict", [False, True])
def test_sizes_that_it_was_not_exported_for_are_refused(function, axis, good, bad, strict):
    model = strop.load(saved(export(function, torch.randn(8), {0: axis}, strict)))
    for x in map(torch.randn, good):
        torch.testing.assert_close(results(model, x), [function(x)])
    for x in map(torch.randn, bad):
        with pytest.raises(strop.InputError, match=r"exported for|assertion"):
            model.run(x)


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        (small().train(), "eval"),
        (nn.Dropout(), "eval"),
        (lambda x: x.add_(1), "in place"),
        (lambda x: torch._foreach_add_([x * 2], 1)[0], "run_decompositions"),
    ],
)
def test_what_a_model_cannot_do_is_refused(model, problem):
    with pytest.raises(strop.ModelError, match=problem):
        strop.load(export(model, torch.randn(2, 3, 9, 9)))


def test_a_file_runs_no_code(tmp_path):
    data, mark = saved(export(small(), torch.randn(2, 3, 9, 9), {0: Dim.AUTO})), tmp_path / "mark"
    code = f"open({str(mark)!r}, 'w')"

    class Payload:
        def __reduce__(self):
            return eval, (code,)

    def in_model(old, new):
        return edited(data, "model.json", lambda text: text.replace(old.encode(), new.encode()))

    assert strop.load(edited(data, "model.pt", lambda _: pickle.dumps(Payload()))).native
    for bad in [
        in_model("Symbol(", json.dumps(code)[1:-1] + " or Symbol("),
        edited(data, "model.json", lambda text: json.dumps(json.loads(text) | {"guards_code": [code]})),
        *[in_model("torch.ops.aten.relu.default", name) for name in ("os.system", "torch.ops.aten.save.default")],
        in_model("aten.relu.default", "aten.from_file.default"),
        edited(data, "weights_config.json", lambda text: text.replace(b'pickle": false', b'pickle": true')),
    ]:
        with pytest.raises(strop.ModelError):
            strop.load(bad)
    assert not mark.exists()


def test_damage_gives_a_clear_error():
    data, draw = saved(export(small(), torch.randn(2, 3, 9, 9))), random.Random(0)

    def garbled(text):
        place = tree = json.loads(text)
        while True:
            key = draw.choice(list(place) if isinstance(place, dict) else range(len(place)))
            if not (isinstance(place[key], dict | list) and place[key]) or draw.random() < 0.1:
                place[key] = draw.choice([None, -1, 2**62, "x", [], {}, 1.5])
                return json.dumps(tree)
            place = place[key]

    files = [data[: len(data) // 2], edited(data, "weight_0", lambda raw: raw[:-1])]
    files += [edited(data, member, garbled) for member in ("model.json", "weights_config.json") for _ in range(100)]
    refused = 0
    for file in files:
        try:
            strop.load(file, device="reference")
        except strop.ModelError:
            refused += 1
    assert refused > 50
