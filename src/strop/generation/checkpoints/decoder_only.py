"""The network of a decoder-only language model, described once for all of `families`."""

from __future__ import annotations

from functools import partial

import numpy as np

from strop.generation.checkpoints import layers
from strop.generation.checkpoints.architecture import Architecture, Experts, Layer
from strop.generation.checkpoints.layers import IS_LONG, POSITION, SLOT, TOKEN, Layers, name_nodes
from strop.generation.checkpoints.rope import Rope
from strop.generation.checkpoints.tensors import Tensor, Tensors
from strop.ir import Graph, Value
from strop.operators import primitives as p
from strop.operators.layers import attention, paged_attention
from strop.operators.layers.experts import mixture
from strop.operators.layers.normalization import rms_norm, softmax
from strop.operators.tensors import indexing, shapes
from strop.operators.tracing import trace


def decoder_graph(sizes: Architecture, tensors: Tensors, bits: int | None, half_cache: bool) -> Graph:
    """With `half_cache`, keys and values are kept as float16."""
    pools = layers.pool_specs(len(sizes.layers), sizes.shared_heads, sizes.depth, half_cache)
    graph = trace(_Network(sizes, tensors, bits).decoder, *layers.STEP_SPECS, *pools)
    tensors.check_all_read()
    graph.metadata |= {"context_length": sizes.context, "long_after": sizes.layers[0].rope.long_after}
    return graph


class _Network(Layers):
    def __init__(self, sizes: Architecture, tensors: Tensors, bits: int | None) -> None:
        super().__init__(tensors, bits)
        self.sizes, self.family, self.activation = sizes, sizes.family, layers.activation_called(sizes.activation)

    def decoder(self, tokens: Value, table: Value, last: Value, *pools: Value) -> list[Value]:
        sizes, updated = self.sizes, []
        self.turns = {rope: _turns(rope, tokens) for rope in dict.fromkeys(layer.rope for layer in sizes.layers)}
        head = embedding = self.vocabulary("embed_tokens", sizes.width)
        x = p.take(embedding.weights, tokens[:, TOKEN])
        x = x * sizes.width**0.5 if self.family.is_gemma else x
        for i, (layer, pool) in enumerate(zip(sizes.layers, pools)):
            queries, pool = self.project(x, f"layers.{i}", layer, tokens, pool)
            if i == len(pools) - 1:  # the other tokens' results would go nowhere
                x, queries, tokens = (p.take(each, last) for each in (x, queries, tokens))
            x = x + self.attend(queries, f"layers.{i}", pool, table, layers.causal_spans(tokens, layer.window))
            x = x + self.feed_forward(x, f"layers.{i}", layer)
            updated.append(pool)
        x = self.norm(x, "norm")
        if sizes.ties_head:
            self.tensors.ignore("lm_head.weight")
        else:
            head = self.vocabulary("lm_head", sizes.width, int(embedding.weights.shape[0]))
        name_nodes("lm_head")
        return [attention.capped(self.biased(head(x), "lm_head"), sizes.logit_cap), *updated]

    def project(self, x: Value, name: str, layer: Layer, tokens: Value, pool: Value) -> tuple[Value, Value]:
        """The queries, and the pool with the new keys and values."""
        sizes, x = self.sizes, self.norm(x, f"{name}.input_layernorm")
        heads = {"q": sizes.heads, "k": sizes.shared_heads, "v": sizes.shared_heads}
        widths = {f"{name}.self_attn.{part}_proj": count * sizes.depth for part, count in heads.items()}
        if f"{name}.self_attn.qkv_proj.weight" in self.tensors:
            parts = shapes.split(self.linear(x, f"{name}.self_attn.qkv_proj", sum(widths.values())), widths.values(), 1)
        else:
            parts = list(self.side_by_side(x, widths))
        queries, keys, values = (p.reshape(y, (x.shape[0], n, sizes.depth)) for y, n in zip(parts, heads.values()))
        if self.family.head_norms:
            queries, keys = self.norm(queries, f"{name}.self_attn.q_norm"), self.norm(keys, f"{name}.self_attn.k_norm")
        name_nodes(f"{name}.self_attn.rotary")
        cos, sin = self.turns[layer.rope]
        queries, keys = attention.rotary(queries, cos, sin), attention.rotary(keys, cos, sin)
        return queries, paged_attention.stored(pool, tokens[:, SLOT], keys, values)

    def attend(self, queries: Value, name: str, pool: Value, table: Value, spans: Value) -> Value:
        name_nodes(f"{name}.self_attn")
        mixed = paged_attention.attend(queries, pool, table, spans, self.sizes.score_scale, self.sizes.score_cap)
        y = self.linear(shapes.flatten(mixed, 1), f"{name}.self_attn.o_proj", self.sizes.width)
        return self.norm(y, f"{name}.post_attention_layernorm") if self.family.is_gemma else y

    def feed_forward(self, x: Value, name: str, layer: Layer) -> Value:
        is_gemma, width = self.family.is_gemma, self.sizes.width
        x = self.norm(x, f"{name}.pre_feedforward_layernorm" if is_gemma else f"{name}.post_attention_layernorm")
        if layer.experts:
            return self.route(x, f"{name}.mlp", layer.experts)
        if f"{name}.mlp.gate_up_proj.weight" in self.tensors:
            gate, up = shapes.split(self.linear(x, f"{name}.mlp.gate_up_proj"), 2, 1)
        else:
            gate = self.linear(x, f"{name}.mlp.gate_proj")
            up = self.linear(x, f"{name}.mlp.up_proj", int(gate.shape[1]))
        y = self.linear(self.activation(gate) * up, f"{name}.mlp.down_proj", width)
        return self.norm(y, f"{name}.post_feedforward_layernorm") if is_gemma else y

    def route(self, x: Value, name: str, experts: Experts) -> Value:
        """The router keeps its floats, since a small error in it picks other experts."""
        name_nodes(f"{name}.gate")
        router = self.tensors.get(f"{name}.gate.weight", experts.count, self.sizes.width).matrix(None)
        shares, chosen = indexing.top_k(softmax(router(x)), experts.chosen)
        shares = shares / p.reduce(shares, "sum", [1]) if experts.normalized else shares
        return mixture(x, chosen, shares, [partial(self.expert, name, experts, i) for i in range(experts.count)])

    def expert(self, name: str, experts: Experts, index: int, x: Value) -> Value:
        def weights(part: str, *shape: int | None) -> Tensor:
            if (stacked := f"{name}.experts.{part}.weight") in self.tensors:  # as in GGUF
                return self.tensors.get(stacked, experts.count, *shape)[index]
            return self.tensors.get(f"{name}.experts.{index}.{part}.weight", *shape)

        label, width = f"{name}.experts.{index}", self.sizes.width
        gate = self.product(x, label, weights("gate_proj", None, width))
        up = self.product(x, label, weights("up_proj", inner := int(gate.shape[1]), width))
        return self.product(self.activation(gate) * up, label, weights("down_proj", width, inner))

    def norm(self, x: Value, name: str) -> Value:
        name_nodes(name)
        weights = self.vector(f"{name}.weight", x)
        return rms_norm(x, weights + 1 if self.family.is_gemma else weights, epsilon=self.sizes.epsilon)


def _turns(rope: Rope, tokens: Value) -> list[Value]:
    """The cosines and the sines, as [tokens, 1, pairs]."""
    choices = np.array([rope.frequencies, rope.long_frequencies or rope.frequencies], np.float32)
    angles = p.cast(tokens[:, POSITION], np.float32)[:, None] * p.take(choices, tokens[:, IS_LONG])
    return [(turn(angles) * rope.gain)[:, None] for turn in (p.cos, p.sin)]
