import numpy as np
import pytest
from scipy.special import softmax

import strop
from strop.operators.attention import attention, band_mask


@pytest.mark.parametrize("device", ["reference", "native"])
def test_grouped_causal_attention_in_which_a_query_sees_nothing(device):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal(shape, np.float32) for shape in [(2, 6, 5, 8), (2, 2, 4, 8), (2, 2, 4, 3)])
    graph = strop.trace(lambda q, k, v: attention(q, k, v, band_mask(5, 4, offset=-1), softcap=2), q, k, v)
    (result,) = strop.load(graph, device=device).run(q, k, v)
    scores = 2 * np.tanh(q[:, :, 1:] @ k.repeat(3, 1).mT / 8**0.5 / 2)
    expected = softmax(np.where(np.tri(4), scores, -np.inf), -1) @ v.repeat(3, 1)
    np.testing.assert_allclose(result[:, :, 1:], expected, atol=1e-5)
    assert not result[:, :, 0].any()
