"""`torch.compile(backend="strop")` against eager PyTorch."""

import copy
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_networks import TRANSFORMERS, agree, small
from torch_operators import Reports

import strop


@pytest.fixture(autouse=True)
def reports():
    """Nothing may be left to PyTorch, unless a test takes it off this list."""
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad(), Reports() as seen:
        yield seen
    assert not seen.left


@pytest.fixture
def calls(monkeypatch):
    """The model, inputs and outputs of each of strop's runs."""
    seen, run = [], strop.Model.run

    def noted(model, *inputs):
        seen.append((model, inputs, run(model, *inputs)))
        return seen[-1][2]

    monkeypatch.setattr(strop.Model, "run", noted)
    return seen


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend="strop", dynamic=dynamic, options=options or None)


@pytest.mark.parametrize("make", TRANSFORMERS)
def test_a_model_is_one_native_region(make, calls):
    model, inputs = make()
    agree(compiled(model)(**inputs).logits, model(**inputs).logits)
    assert len(calls) == 1 and calls[0][0].native


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_shapes_change_and_tensors_are_not_copied(layout, calls):
    model = small()[:3].to(memory_format=layout)
    function = compiled(model, dynamic=True)
    for shape in [(2, 3, 9, 11), (4, 3, 20, 7), (5, 3, 8, 8)]:
        x = torch.randn(shape).contiguous(memory_format=layout)
        torch.testing.assert_close(y := function(x), model(x), check_stride=True)
        _, (given,), (returned,) = calls[-1]
        assert (given.ctypes.data, returned.ctypes.data) == (x.data_ptr(), y.data_ptr())
    assert len({id(model) for model, _, _ in calls}) == 1


@pytest.mark.parametrize(
    "function",
    [
        nn.AdaptiveAvgPool2d(7),
        nn.AdaptiveMaxPool2d(2, return_indices=True),
        lambda x: x[..., : -(-x.shape[-1] // 4)] * (-x.shape[-1] // 3),
        lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"),
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True).roll(x.shape[-1] % 5, -1),
    ],
)
def test_one_graph_serves_many_sizes(function):
    ours = compiled(function)
    for size in (7, 14, 10, 16, 13, 4, 30):
        x = torch.randn(2, 3, size, size + 1)
        torch.testing.assert_close(ours(x), function(x))


@pytest.mark.parametrize(
    ("function", "given"),
    [
        (
            lambda x, i: torch.zeros(3).scatter_reduce(0, i, x, "mean", include_self=False),
            [[1.0, 2, 4, 8, 16], [0, 0, 1, 1, 1]],
        ),
        (lambda x: F.avg_pool2d(x, 2, divisor_override=1), [[[[1.0, 2], [3, 4]]]]),
        (lambda n: torch.div(n, 3, rounding_mode="trunc"), [[370370367, -7]]),
        (torch.atan2, [[0.0, -0.0], [-1.0, -1.0]]),
        (torch.logaddexp, [[100.0], [1.0]]),
        (lambda x: torch.expm1(x) * 1e9, [[1e-9]]),
        (lambda a, b: a // b, [[1.0, -1.0, 0.0], [0.1, 0.1, -3.0]]),
        (lambda x: x.t().as_strided((2, 2), (1, 1), 1) * 1, [[[1.0, 2], [3, 4]]]),
        (lambda x: (x + 1).as_strided((2, 2), (1, 1), 1) * 1, [[[1.0, 2], [3, 4]]]),
        (lambda x: x.sort().indices + x.argmax(), [[2.0, float("nan"), float("inf"), -0.0, 0.0]]),
        (lambda x: x.to(torch.uint8) + 200, [[100.0, -3.0]]),
    ],
)
def test_corners(function, given):
    tensors = [torch.tensor(each) for each in given]
    torch.testing.assert_close(compiled(function)(*tensors), function(*tensors))


def test_changed_weights_are_never_stale(calls):
    model, x = small(), torch.randn(2, 3, 9, 9)
    weight, shared = model[0].weight, model[0].bias.detach().numpy()
    raw = np.from_dlpack(weight.detach())
    ours, other = compiled(model), compiled(lambda x: x * weight.sum())
    changes = [
        lambda: None,
        lambda: weight.data.mul_(-2),
        lambda: np.add(shared, 1, out=shared),
        lambda: np.copyto(raw, raw[::-1].copy()),
        lambda: model[1].running_mean.data.add_(0.5),
        lambda: setattr(weight, "data", weight.data.flip(0)),
        lambda: model.load_state_dict(small().state_dict()),
    ]
    for change in changes:
        change()
        agree(ours(x), model(x))
        agree(other(x), x * weight.sum())
    twin = copy.deepcopy(model)
    twin[0].weight.neg_()
    agree(compiled(twin)(x), twin(x))
    assert len(calls) == 2 * len(changes) + 1
    assert len({id(model) for model, _, _ in calls}) == 4, "weights that keep changing cost one compilation"


def test_weights_that_last_are_compiled_in_again(calls):
    model, x = small(), torch.randn(2, 3, 9, 9)
    ours = compiled(model)
    ours(x), model[0].weight.neg_()
    for _ in range(6):
        agree(ours(x), model(x))
    assert [len(inputs) == 1 for _, inputs, _ in calls] == [True, *[False] * 4, True, True]


@pytest.mark.parametrize("threads", [1, 3])
def test_any_byte_of_a_large_weight_counts(threads):
    model, x = nn.Linear(1024, 6500), torch.ones(2, 1024)
    ours = compiled(model, threads=threads)
    ours(x)
    for place in [(0, 0), (2166, 682), (2166, 683), (6499, 1023)]:
        before = float(model.weight[place])
        model.weight[place] = 50
        agree(ours(x), model(x))
        model.weight[place] = before


def test_weights_stay_as_they_were():
    model, x = small(), torch.randn(2, 3, 9, 9)
    ours, weight = compiled(model), model[0].weight
    ours(x), ours(x)
    saved, size = weight.clone(), weight.untyped_storage().size()
    weight.untyped_storage().resize_(0), weight.untyped_storage().resize_(size), weight.copy_(saved * 2)
    agree(ours(x), model(x))
    x.resize_(1000)


def test_frozen_weights_are_read_once_for_each_module():
    first, second, x = small(), small(), torch.randn(2, 3, 9, 9)
    expected = first(x)
    ours = compiled(first, freeze=True)
    ours(x), first[0].weight.neg_()
    agree(ours(x), expected)
    agree(compiled(second, freeze=True)(x), second(x))


def test_weights_are_not_stale_under_inductors_freezing():
    model, x = small(), torch.randn(2, 3, 9, 9)
    ours = compiled(model)
    with torch._inductor.config.patch(freezing=True):
        for _ in range(2):
            agree(ours(x), model(x))
            model[0].weight.data.neg_()


def test_threads_share_graphs_and_weights():
    models, x = [nn.Linear(256, 64) for _ in range(5)], torch.randn(8, 256)
    pairs, errors = [(compiled(model), model(x)) for model in models], []
    pairs[0][0](x)

    @torch.no_grad()
    def work():
        for ours, expected in pairs * 20:
            errors.append(float((ours(x) - expected).abs().max()))

    threads = [threading.Thread(target=work) for _ in range(4)]
    [each.start() for each in threads], [each.join() for each in threads]
    assert len(errors) == 400 and max(errors) < 1e-4


def test_numbers_layouts_and_narrow_floats(calls):
    def function(x, count, scale):
        return (x.t() * scale + count).relu(), x.to(torch.bfloat16) * 2

    ours = compiled(function)
    for count, scale in [(1, 0.5), (2, 0.25), (7, 3.0)]:
        x = torch.randn(3, 5)
        torch.testing.assert_close(ours(x, count, scale), function(x, count, scale), check_stride=True)
    assert len(calls) == 3


def test_autocast_is_followed():
    model, x = small(), torch.randn(2, 3, 9, 9)
    with torch.autocast("cpu"):
        torch.testing.assert_close(compiled(model)(x), model(x), atol=0.01, rtol=0.02)


def test_options_reach_the_model(calls):
    model, x = small(), torch.randn(2, 3, 9, 9)
    compiled(model, precision=16, threads=2)(x)
    assert (calls[0][0].options.settings.precision, calls[0][0].options.threads) == (16, 2)
    for options, problem in [
        ({"precision": 4}, "precision must"),
        ({"freeze": "no"}, "freeze must"),
        ({"x": 1}, "'x'"),
    ]:
        with pytest.raises(Exception, match=problem):
            compiled(model, **options)(x)


def test_gradients_stay_with_pytorch():
    model, x = small().train(), torch.randn(2, 3, 9, 9)
    twin = copy.deepcopy(model)
    with torch.enable_grad(), pytest.warns(UserWarning, match="no_grad"):
        compiled(model)(x).sum().backward()
        twin(x).sum().backward()
    torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_buffers_change():
    model = small().train()
    twin, ours = copy.deepcopy(model), compiled(model)
    for x in torch.randn(3, 2, 3, 9, 9):
        agree(ours(x), twin(x))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_inputs_change_and_views_share_memory():
    def function(x):
        x[1:].mul_(2)
        y = x + 1
        return x[0], y, y.t()[1], y.expand(2, 3, 3), x + 1

    seen = []
    for each in (function, compiled(function)):
        x = torch.arange(9.0).view(3, 3)
        results = each(x)
        results[0].neg_(), results[2].zero_()
        seen.append([x, *results])
    torch.testing.assert_close(*seen, check_stride=True)


def test_what_strop_lacks_runs_in_pytorch_between_regions(reports, calls):
    def function(x):
        noise = torch.rand(x.shape[0], 3)
        return (torch.linalg.matrix_exp((x * 2).t()) + noise).tanh()[1:], torch.rand(2)

    ours = compiled(function)
    for x in torch.randn(2, 3, 3):
        torch.testing.assert_close(*[(torch.manual_seed(0), each(x))[1] for each in (ours, function)])
    assert reports.regions == [2] and len(calls) == 4
    assert "linalg_matrix_exp" in reports.messages[0]
    reports.left.clear()


def test_an_integer_linspace_truncates_its_ends(reports):
    def function(n):
        return n + torch.linspace(4.3, -3, 50, dtype=torch.int64)

    torch.testing.assert_close(compiled(function)(torch.tensor(1)), function(torch.tensor(1)))
    reports.left.clear()


@pytest.mark.parametrize(
    "function",
    [F.embedding, lambda i, x: x[i], lambda i, x: x.gather(0, i[None]), lambda i, x: x.index_add(0, i, x[:2])],
)
def test_a_bad_index_raises_pytorchs_error_and_changes_nothing(function, calls):
    x, ours = torch.randn(5, 4), compiled(lambda i, x: function(i, x) * 2)
    ours(torch.tensor([1, 2]), x)
    for bad in (5, -6, 2**32):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            ours(torch.tensor([1, bad]), x)
    agree(ours(torch.tensor([4, 0]), x), function(torch.tensor([4, 0]), x) * 2)
    assert len(calls) == 2
