"""A one-layer decoder over bytes, in the forms that exporters write, and ONNX Runtime's logits for it."""

import json
import re

import numpy as np
import onnx
from onnx import numpy_helper
from onnx_models import floats
from ort_oracle import session

VOCABULARY, END, CONTEXT = 258, 257, 700
TEMPLATE = """{% for message in messages %}
    {% if message.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}
    {% generation %}[{{ message.role }}] {{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}"""
GRAPH = """<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]> main (
    int64[batch, n] input_ids, int64[batch, total] attention_mask, int64[batch, n] position_ids,
    float[batch, 1, past, 16] "past_key_values.0.key", float[batch, 1, past, 16] "past_key_values.0.value"
) => (
    float[batch, n, 258] logits,
    float[batch, 1, total, 16] "present.0.key", float[batch, 1, total, 16] "present.0.value"
)
<int64[1] one = {1}, int64[1] two = {2}, int64 zero = {0}, int64 step = {1}, float hidden = {-1e9}> {
    words = Gather(embedding, input_ids)
    places = Gather(positions, position_ids)
    x = Add(words, places)
    q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
    sizes = Shape(attention_mask)
    total = Gather(sizes, step)
    ATTENTION
    y = Add(x, attended)
    product = MatMul(y, head)
    logits = Add(product, bias)
}"""
PLAIN = """
    q4 = Unsqueeze(q, one)  k4 = Unsqueeze(k, one)  v4 = Unsqueeze(v, one)
    "present.0.key" = Concat<axis=-2>("past_key_values.0.key", k4)
    "present.0.value" = Concat<axis=-2>("past_key_values.0.value", v4)
    keys = Transpose<perm=[0, 1, 3, 2]>("present.0.key")
    scores = MatMul(q4, keys)
    columns = Range(zero, total, step)
    rows = Unsqueeze(position_ids, two)
    seen = LessOrEqual(columns, rows)
    masked = Where(seen, scores, hidden)
    weights = Softmax(masked)
    mixed = MatMul(weights, "present.0.value")
    attended = Squeeze(mixed, one)
"""


def _branch(name, body):
    """One of the two graphs that optimum merges: for a first prompt, and for a later token."""
    body = body.replace('"present.0.key"', f"{name}_k").replace('"present.0.value"', f"{name}_v")
    results = f"float[] {name}_y, float[] {name}_k, float[] {name}_v"
    return f"{name}_branch = {name}_graph () => ({results}) {{ {body.replace('attended', f'{name}_y')} }}"


FIRST = re.sub(r'Concat<axis=-2>\(".*", ', "Identity(", PLAIN)
FORMS = {
    "concat": PLAIN,
    "merged": f"""attended, "present.0.key", "present.0.value" = If(use_cache_branch)
        <{_branch("then", PLAIN)}, {_branch("else", FIRST)}>""",
    "grouped": """
    count = ReduceSum<keepdims=0>(attention_mask, one)
    last = Sub(count, one)
    last32 = Cast<to=6>(last)  total32 = Cast<to=6>(total)
    attended, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1>(
        q, k, v, "past_key_values.0.key", "past_key_values.0.value", last32, total32)
    """,
    "other": """
    attended, "present.0.key", "present.0.value" = com.microsoft.MultiHeadAttention<num_heads=1, unidirectional=1>(
        q, k, v, "", "", "", "past_key_values.0.key", "past_key_values.0.value")
    """,
}


def write_decoder(folder, form="concat"):
    model = onnx.parser.parse_model(GRAPH.replace("ATTENTION", FORMS[form]))
    if form == "merged":
        model.graph.input.append(onnx.helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1]))
    shapes = {
        "embedding": (VOCABULARY, 16),
        "positions": (CONTEXT, 16),
        "head": (16, VOCABULARY),
        "bias": (VOCABULARY,),
    }
    for seed, (name, shape) in enumerate((shapes | dict.fromkeys(["wq", "wk", "wv"], (16, 16))).items()):
        model.graph.initializer.append(numpy_helper.from_array(floats(*shape, seed=seed) / 2, name))
    onnx.save(model, folder / "model.onnx")
    for name, content in {
        "config": {"max_position_embeddings": CONTEXT},
        "tokenizer_config": {"chat_template": TEMPLATE, "eos_token": {"content": "</s>"}},
        "tokenizer": _tokenizer(),
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def _tokenizer():
    """Token n is byte n."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    vocabulary = {chr(i) if i < 128 else f"<0x{i:02X}>": i for i in range(256)} | {"<s>": 256, "</s>": END}
    return {
        "version": "1.0",
        "added_tokens": [{"id": vocabulary[name], "content": name, **flags} for name in ("<s>", "</s>")],
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": []},
    }


def scripted(decoder, text):
    """Makes `decoder` answer any prompt with `text`, a byte at a time, whatever its network says."""
    network, script = decoder.engine.run, [*text.encode(), END]

    def run(rows):
        logits = network(rows)
        for row, (cache, tokens) in zip(logits, rows):
            cache.step = 0 if len(tokens) > 1 else getattr(cache, "step", -1) + 1
            row[script[cache.step]] += 1000
        return logits

    decoder.engine.run = run
    return decoder


def oracle(folder):
    """A function from all the tokens so far to the next one's logits, which uses no cache."""
    model, empty = session((folder / "model.onnx").read_bytes()), np.zeros((1, 1, 0, 16), np.float32)

    def logits(tokens):
        ids = np.array([tokens])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
        feed |= {each.name: np.array([False]) for each in model.get_inputs()[5:]}
        return model.run(None, feed | {"past_key_values.0.key": empty, "past_key_values.0.value": empty})[0][0, -1]

    return logits
