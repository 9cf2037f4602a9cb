"""ONNX's node tests: the passing set may only grow, and what does not pass must be refused."""

import pytest
from onnx_cases import PASSING, cases, judge

SHARDS = 16  # the cases take seconds to generate, so they are not made at collection
LISTED = set(PASSING.read_text().split())
ON_STRINGS = ("test_str", "test_regex_", "test_equal_string", "test_ai_onnx_ml_label_encoder_")
IN_PYTHON = ("test_image_decoder_", "test_training_dropout", *ON_STRINGS)
# Where the exact result is 0, which strop gives, the expected data holds float32 noise above the case's tolerance.
NOISY = {"test_dft_inverse", "test_dft_inverse_opset19"}
# This expects float16 to be rounded after every step, and is two units in the last place from the float32 result.
NOISY |= {"test_attention_4d_causal_fp16_expanded"}
RANDOM = "test_bernoulli"  # these expect one draw of NumPy's, which ONNX says that no runtime need repeat


def has_containers(name):
    """Lists of arrays are unpacked and packed in Python."""
    graph = cases()[name].model.graph
    return not all(info.type.HasField("tensor_type") for info in [*graph.input, *graph.output])


def allowed(name):
    if name in LISTED:
        return {"native", "fallback"} if name.startswith(IN_PYTHON) or has_containers(name) else {"native"}
    return {"wrong", "native"} if name in NOISY or name.startswith(RANDOM) else {"native", "fallback", "refused"}


def test_the_list_covers_the_suite():
    on_tensors = [name for name in cases() if not has_containers(name)]
    assert sum(allowed(name) == {"native"} for name in on_tensors) >= 0.97 * len(on_tensors)
    assert len(LISTED & cases().keys()) >= 0.99 * len(cases())


@pytest.mark.parametrize("shard", range(SHARDS))
def test_node_cases(shard):
    outcomes = {name: judge(name) for name in sorted(cases())[shard::SHARDS]}
    assert not {name: outcome for name, outcome in outcomes.items() if outcome.split(":")[0] not in allowed(name)}
