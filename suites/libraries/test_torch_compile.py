"""`torch.compile(backend="strop")` and `strop.load` of PyTorch's programs, against eager PyTorch."""

import copy

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import strop

pytestmark = pytest.mark.filterwarnings("error:strop leaves")


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """The model, inputs and outputs of each of strop's runs."""
    seen, run = [], strop.Model.run

    def noted(model, *inputs):
        seen.append((model, inputs, run(model, *inputs)))
        return seen[-1][2]

    monkeypatch.setattr(strop.Model, "run", noted)
    return seen


def agree(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-4 * float(expected.max() - expected.min()))


def small():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()


def resnet():
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1])
    return transformers.ResNetForImageClassification(config), {"pixel_values": torch.randn(2, 3, 40, 40)}


SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}


def vit():
    config = transformers.ViTConfig(image_size=32, patch_size=8, **SIZES)
    return transformers.ViTForImageClassification(config), {"pixel_values": torch.randn(2, 3, 32, 32)}


def bert():
    mask = (torch.arange(9) < torch.tensor([[9], [5]])).long()
    inputs = {"input_ids": torch.randint(99, (2, 9)), "attention_mask": mask}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=99, **SIZES)), inputs


@pytest.mark.parametrize("make", [resnet, vit, bert])
def test_a_model_agrees_with_eager(make, calls):
    model, inputs = make()
    agree(torch.compile(model.eval(), backend="strop")(**inputs).logits, model(**inputs).logits)
    assert len(calls) == 1 and calls[0][0].native


def test_shapes_change_and_tensors_are_not_copied(calls):
    model = small()
    compiled = torch.compile(model, backend="strop", dynamic=True)
    for shape in [(2, 3, 9, 11), (4, 3, 20, 7), (5, 3, 8, 8)]:
        x = torch.randn(shape)
        agree(y := compiled(x), model(x))
        _, (given,), (returned,) = calls[-1]
        assert (given.ctypes.data, returned.ctypes.data) == (x.data_ptr(), y.data_ptr())
    assert len({id(model) for model, _, _ in calls}) == 1


def test_changed_weights_are_never_stale(calls):
    model, x = small(), torch.randn(2, 3, 9, 9)
    weight, shared = model[0].weight, model[0].bias.detach().numpy()
    compiled, other = torch.compile(model, backend="strop"), torch.compile(lambda x: x * weight.sum(), backend="strop")
    changes = [
        lambda: None,
        lambda: weight.data.mul_(-2),
        lambda: np.add(shared, 1, out=shared),
        lambda: model[1].running_mean.data.add_(0.5),
        lambda: setattr(weight, "data", weight.data.flip(0)),
        lambda: model.load_state_dict(small().state_dict()),
        lambda: weight.detach().numpy().fill(0.1),
    ]
    for change in changes:
        change()
        agree(compiled(x), model(x))
        agree(other(x), x * weight.sum())
    twin = copy.deepcopy(model)
    twin[0].weight.neg_()
    agree(torch.compile(twin, backend="strop")(x), twin(x))
    assert len(calls) == 2 * len(changes) + 1


def test_weights_that_dynamo_freezes_are_never_stale(calls):
    model, x = small(), torch.randn(2, 3, 9, 9)
    compiled = torch.compile(model, backend="strop")
    with torch._inductor.config.patch(freezing=True):
        for _ in range(2):
            agree(compiled(x), model(x))
            model[0].weight.data.neg_()
    assert [len(inputs) for _, inputs, _ in calls] == [1, 1]


def test_numbers_layouts_and_narrow_floats(calls):
    def function(x, count, scale):
        return (x.t() * scale + count).relu(), x.to(torch.bfloat16) * 2

    compiled = torch.compile(function, backend="strop")
    for count, scale in [(1, 0.5), (2, 0.25), (7, 3.0)]:
        x = torch.randn(3, 5)
        torch.testing.assert_close(compiled(x, count, scale), function(x, count, scale), check_stride=True)
    assert len(calls) == 3


def test_options_reach_the_model(calls):
    model, x = small(), torch.randn(2, 3, 9, 9)
    torch.compile(model, backend="strop", options={"precision": 16, "threads": 2})(x)
    assert (calls[0][0].options.settings.precision, calls[0][0].options.threads) == (16, 2)
    with pytest.raises(Exception, match="precision must be"):
        torch.compile(model, backend="strop", options={"precision": 4})(x)


def test_training_stays_with_pytorch():
    model, x = small().train(), torch.randn(2, 3, 9, 9)
    twin = copy.deepcopy(model)
    with torch.enable_grad(), pytest.warns(UserWarning, match="no_grad"):
        torch.compile(model, backend="strop")(x).sum().backward()
        twin(x).sum().backward()
    torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.add_(1) * 2, "in place"),
        (lambda x: x + torch.rand(3, 3), "random"),
        (lambda x: x[0], "view"),
        (lambda x: torch.linalg.matrix_exp(x) + 1, "export"),
    ],
)
def test_what_strop_cannot_take_stays_with_pytorch(function, reason, calls):
    seen = []
    with pytest.warns(UserWarning, match=reason):
        for each in (function, torch.compile(function, backend="strop")):
            torch.manual_seed(0)
            x = torch.randn(3, 3)
            seen.append([each(x), each(x), x])
    torch.testing.assert_close(*seen)
    assert not calls


def test_a_bad_index_raises_pytorchs_error_and_changes_nothing(calls):
    table = nn.Embedding(5, 4)
    compiled = torch.compile(lambda ids: table(ids) * 2, backend="strop")
    compiled(torch.tensor([1, 2]))
    with pytest.raises(IndexError):
        compiled(torch.tensor([1, 9]))
    agree(compiled(torch.tensor([4, 0])), table.weight[[4, 0]] * 2)
    assert len(calls) == 2


def test_load_takes_programs():
    model, x = small(), torch.randn(2, 3, 9, 9)
    exported = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    program, more = torch.onnx.export(exported, verbose=False), torch.randn(3, 3, 9, 9)
    for each in (exported, program, program.model_proto):
        agree(torch.from_numpy(strop.load(each).run(more)[0]), model(more))
    with pytest.raises(strop.ModelError, match="running_mean"):
        strop.load(torch.export.export(model.train(), (x,)))
