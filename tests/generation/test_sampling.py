"""The choice of tokens, against the definitions written out over ONNX Runtime's logits."""

import itertools
import json

import numpy as np
import pytest
from decoder_folders import END, VOCABULARY, oracle
from scipy.special import log_softmax

from strop.generation.sampling import Sampler, Sampling, highest


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1}, [0.1, 0.4, 0.2, 0.3, 0]),
        ({"temperature": 0.5}, [1, 16, 4, 9, 0]),
        ({"top_k": 2}, [0, 4, 0, 3, 0]),
        ({"top_p": 0.75}, [0, 4, 2, 3, 0]),
        ({"min_p": 0.4}, [0, 4, 2, 3, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3, 0]),
        ({"temperature": 0, "top_k": 3}, [0, 1, 0, 0, 0]),
    ],
)
def test_samples_follow_the_distribution(options, expected):
    sampler, logits = Sampler(Sampling(**options, seed=0)), np.float32([*np.log([0.1, 0.4, 0.2, 0.3]) + 5, -np.inf])
    counts = np.bincount([sampler.choose(logits, []) for _ in range(3000)], minlength=5)
    np.testing.assert_allclose(counts / 3000, np.divide(expected, sum(expected)), atol=0.025)
    np.testing.assert_equal(counts == 0, np.equal(expected, 0))


def test_penalties_and_logprobs(folder, decoder):
    options = {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": -0.4, "logit_bias": {END: -99}}
    answer, network = decoder.generate([1, 2, 2], max_tokens=60, logprobs=3, **options), oracle(folder)
    list(answer)
    assert len(set(answer.tokens)) < len(answer.tokens) == len(answer.logprobs) == 60
    for i, (token, logprob, top) in enumerate(answer.logprobs):
        logits = network([1, 2, 2, *answer.tokens[:i]])
        wanted = log_softmax(logits)
        assert list(top) == np.argsort(-wanted)[:3].tolist()
        np.testing.assert_allclose([logprob, *top.values()], wanted[[token, *top]], atol=1e-3)
        for seen in {1, 2, *answer.tokens[:i]}:
            logits[seen] = logits[seen] / 1.2 if logits[seen] > 0 else logits[seen] * 1.2
        counts = np.bincount(np.array(answer.tokens[:i], int), minlength=VOCABULARY)
        assert token == answer.tokens[i] == (logits - 0.3 * (counts > 0) + 0.4 * counts)[:END].argmax()


@pytest.mark.parametrize("size", [3, 200, 5001])
def test_the_highest_scores_are_found(size):
    scores = np.random.default_rng(size).permutation(size).astype(np.float32)
    for count in (0, 1, 7, 40):
        assert highest(scores, count).tolist() == np.argsort(-scores)[:count].tolist()


@pytest.mark.parametrize("length_penalty", [0, 1, 2])
def test_enough_beams_find_the_best_answer(length_penalty, folder, decoder):
    allowed, network = [65, 66, 67, END], oracle(folder)

    def score(tokens):
        total = sum(log_softmax(network([5, 6, *tokens[:i]]))[token] for i, token in enumerate(tokens))
        return total / len(tokens) ** length_penalty

    answers = [
        [*start, last] for n in range(3) for start in itertools.product(allowed[:3], repeat=n) for last in allowed
    ]
    best = max([tokens for tokens in answers if tokens[-1] == END or len(tokens) == 3], key=score)
    bias = {token: -1e6 for token in range(VOCABULARY) if token not in allowed}
    answer = decoder.generate([5, 6], beams=64, max_tokens=3, logit_bias=bias, length_penalty=length_penalty)
    assert answer.text == bytes(token for token in best if token != END).decode()
    assert answer.score == pytest.approx(score(best), abs=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_an_answer_meets_its_schema(seed, decoder):
    properties = {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["é", "b"]}, "maxItems": 2},
    }
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    answer = decoder.generate("Hi", schema=schema, temperature=2, seed=seed, max_tokens=None)
    found = json.loads(answer.text)
    assert answer.reason == "stop" and list(found) == list(properties)
    assert len(found["name"]) <= 6 and 3 <= found["age"] <= 120 and set(found["tags"]) <= {"é", "b"}
