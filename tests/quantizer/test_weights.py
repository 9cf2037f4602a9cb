"""Weights alone, in ONNX Runtime and LiteRT."""

import numpy as np
import pytest
from float_networks import F, decibels, network, operators, results

import strop
from strop.tools.verify import verify

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_fewer_bits_are_smaller_and_samples_help(tmp_path, suffix):
    text = """g (float[1, 8, 128] x) => (float[1, 8, 40] y) {
        a = MatMul(x, w1) b = Add(a, b1) c = Relu(b) y = MatMul(c, w2) }"""
    original = network(tmp_path / "float.onnx", text, w1=[128, 96], b1=[96], w2=[96, 40])
    samples = F(RNG.normal(size=(80, 8, 12)) @ RNG.normal(size=(12, 128)) + RNG.normal(size=(80, 8, 128)) / 4)
    found = {}
    for name, bits, data in [("eight", 8, None), ("four", 4, None), ("taught", 4, samples[:72])]:
        report = strop.quantize(original, path := tmp_path / f"{name}{suffix}", data, weights=bits)
        found[name] = decibels(results(path, samples[72:]), results(original, samples[72:]))
        assert report.sizes[1] < report.sizes[0] * (bits + 1.5) / 32
    assert found["eight"] > 35 and found["four"] > 17 and found["taught"] > found["four"] + 4
    assert verify(path, [[samples[:1]]], device="reference").passed


def test_weights_too_large_for_one_file_go_in_a_second(tmp_path, monkeypatch):
    monkeypatch.setattr("strop.formats.onnx.writer.MAX_INLINE_BYTES", 1000)
    text = "g (float[1, 128] x) => (float[1, 70] y) { a = MatMul(x, w1) y = MatMul(a, w2) }"
    original, x = network(tmp_path / "float.onnx", text, w1=[128, 96], w2=[96, 70]), F(RNG.normal(size=(4, 128)))
    report = strop.quantize(original, path := tmp_path / "ours.onnx", weights=8)
    assert report.sizes[1] == path.stat().st_size + (tmp_path / "ours.onnx.data").stat().st_size
    assert decibels(results(path, x), results(original, x)) > 35


def test_a_tied_table_is_stored_once(tmp_path):
    text = """g (int64[1, 5] ids) => (float[1, 5, 600] y) {
        x = Gather(table, ids) a = MatMul(x, w1) b = MatMul(a, w2) head = Transpose(table) y = MatMul(b, head) }"""
    original, path = (
        network(tmp_path / "float.onnx", text, table=[600, 64], w1=[64, 50], w2=[50, 64]),
        tmp_path / "ours.onnx",
    )
    strop.quantize(original, path, weights=8)
    ids = RNG.integers(0, 600, (3, 5))
    assert decibels(results(path, ids), results(original, ids)) > 35
    assert "GatherBlockQuantized" in operators(path) and path.stat().st_size < 1.15 * (600 + 114) * 64 + 2000
    assert decibels(strop.load(path).run(ids[:1])[0], results(original, ids[:1])) > 35
