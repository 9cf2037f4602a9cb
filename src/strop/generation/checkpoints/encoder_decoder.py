"""The two networks of an encoder-decoder model, described once for all of `encoder_families`.

The encoder's graph takes one source. It stores what each decoder layer will attend to in those pages of its pool:

    (source, pages[count], pools...) -> pools...

The decoder's graph is a pass as `layers` describes it. Beams name the same source, so they read its pages together.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from strop.generation.checkpoints import layers
from strop.generation.checkpoints.encoder_families import EncoderDecoder
from strop.generation.checkpoints.layers import POSITION, SLOT, SOURCE, SOURCE_LENGTH, TOKEN, Layers, name_nodes
from strop.generation.checkpoints.tensors import Matrix, Tensors
from strop.ir import Dim, Graph, Value
from strop.operators import primitives as p
from strop.operators.layers import activations, attention, paged_attention
from strop.operators.layers.normalization import layer_norm, rms_norm, softmax
from strop.operators.layers.paged_attention import PAGE
from strop.operators.tensors import shapes
from strop.operators.tracing import trace

EMBEDDINGS = ("shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head")  # a file keeps any one of tied ones
HEADS = ("lm_head", "proj_out")
Branch = Callable[[Value], Value]


def encoder_graph(sizes: EncoderDecoder, tensors: Tensors, bits: int | None, half_cache: bool) -> Graph:
    source = ((sizes.mels, 2 * sizes.source_limit), np.float32) if sizes.source_limit and sizes.mels else None
    specs = [source or (("tokens",), np.int32), (("count",), np.int32), *_pools(sizes, half_cache)]
    graph = trace(_Stack(sizes, tensors, bits, "encoder").encoder, *specs)
    graph.metadata |= {"source_limit": sizes.source_limit}
    return graph


def decoder_graph(sizes: EncoderDecoder, tensors: Tensors, bits: int | None, half_cache: bool) -> Graph:
    graph = trace(_Stack(sizes, tensors, bits, "decoder").decoder, *layers.STEP_SPECS, *_pools(sizes, half_cache))
    graph.metadata |= {"context_length": sizes.context, "long_after": None}
    return graph


def _pools(sizes: EncoderDecoder, half: bool) -> list[object]:
    decoder = sizes.sides["decoder"]
    return layers.pool_specs(decoder.layers, decoder.heads, decoder.depth, half)


class _Stack(Layers):
    """The encoder or the decoder, as `side` says."""

    def __init__(self, sizes: EncoderDecoder, tensors: Tensors, bits: int | None, side: str) -> None:
        super().__init__(tensors, bits)
        self.sizes, self.family, self.side, self.own = sizes, sizes.family, side, sizes.sides[side]
        self.activation = layers.activation_called(sizes.activation)
        self.scale = 1.0 if self.family.is_t5 else self.own.depth**-0.5

    def encoder(self, source: Value, pages: Value, *pools: Value) -> list[Value]:
        x = self.hear(source) if self.sizes.mels else self.embed(self.embedding(), source)
        positions = p.iota(x.shape[0])
        x, bias = self.place(x, positions), self.position_bias(positions, x.shape[0])
        for i in range(self.own.layers):
            x = self.residual(x, self.name("self_norm", i), partial(self.attend_to_all, i, bias))
            x = self.residual(x, self.name("feed_norm", i), partial(self.feed_forward, i))
        x, decoder, updated = self.finish(x), self.sizes.sides["decoder"], []
        for i, pool in enumerate(pools):
            name = self.family.names["cross"].format(side="decoder", i=i)
            keys, values = self.split_heads(x, name, self.family.projections[1:3], decoder.heads, decoder.depth)
            updated.append(paged_attention.stored_in_pages(pool, pages, keys, values))
        return updated

    def decoder(self, tokens: Value, table: Value, last: Value, *pools: Value) -> list[Value]:
        embedding, positions = self.embedding(), tokens[:, POSITION]
        x, updated = self.place(self.embed(embedding, tokens[:, TOKEN]), positions), list(pools)
        bias = self.position_bias(positions, table.shape[1] * PAGE)
        bias = None if bias is None else p.transpose(bias, (1, 0, 2))
        sources = shapes.stack([tokens[:, SOURCE], positions * 0, tokens[:, SOURCE_LENGTH]], 1)

        def attend_to_past(i: int, y: Value) -> Value:
            queries, keys, values = self.project(y, self.name("self", i), 3)
            updated[i] = paged_attention.stored(pools[i], tokens[:, SLOT], keys, values)
            mixed = paged_attention.attend(queries, updated[i], table, layers.causal_spans(tokens), self.scale, 0, bias)
            return self.merge(mixed, self.name("self", i))

        def attend_to_source(i: int, y: Value) -> Value:
            (queries,) = self.project(y, name := self.name("cross", i), 1)
            return self.merge(paged_attention.attend(queries, updated[i], table, sources, self.scale), name)

        for i in range(self.own.layers):
            x = self.residual(x, self.name("self_norm", i), partial(attend_to_past, i))
            x = self.residual(x, self.name("cross_norm", i), partial(attend_to_source, i))
            x = self.residual(x, self.name("feed_norm", i), partial(self.feed_forward, i))
        return [self.logits(self.finish(p.take(x, last)), embedding), *updated]

    def name(self, part: str, layer: int = 0) -> str:
        """T5 numbers the parts of a block, and the decoder's has one more."""
        return self.family.names[part].format(side=self.side, i=layer, last=1 if self.side == "encoder" else 2)

    def embedding(self) -> Matrix:
        names = [name for name in (f"{self.side}.embed_tokens", *EMBEDDINGS) if f"{name}.weight" in self.tensors]
        return self.vocabulary(names[0] if names else EMBEDDINGS[0], self.sizes.width)

    def embed(self, embedding: Matrix, tokens: Value) -> Value:
        x = p.take(embedding.weights, tokens)
        return x * self.sizes.width**0.5 if self.sizes.scales_embedding else x

    def hear(self, spectrogram: Value) -> Value:
        """Two convolutions along time, of which the second halves it."""
        x = p.transpose(spectrogram, (1, 0))
        for name, stride in (("encoder.conv1", 1), ("encoder.conv2", 2)):
            name_nodes(name)
            weights = self.tensors.get(f"{name}.weight", self.sizes.width, int(x.shape[1]), 3).floats()
            y = p.convolve(x[None, None], p.transpose(weights, (0, 2, 1))[:, None], (1, stride), pads=((0, 0), (1, 1)))
            x = activations.gelu(self.biased(y[0, 0], name))
        return x

    def place(self, x: Value, positions: Value) -> Value:
        """Add each position's embedding, where there is one."""
        if self.family.has_sinusoids:
            x += p.take(_sinusoids(self.sizes.context or 0, self.sizes.width), positions)
        elif not self.family.is_t5:
            table = self.tensors.get(f"{self.side}.embed_positions.weight", None, self.sizes.width)
            x += p.take(table[self.family.first_position :].floats(), positions)
        return self.norm(x, self.name("first_norm")) if "first_norm" in self.family.names else x

    def position_bias(self, positions: Value, keys: Dim) -> Value | None:
        """T5's bias for each distance, as [heads, queries, keys]."""
        if not self.family.is_t5:
            return None
        table = self.tensors.get(f"{self.name('self')}.relative_attention_bias.weight", None, self.own.heads)
        reach = self.sizes.farthest
        by_distance = table[_buckets(table.shape[0], reach, both_ways=self.side == "encoder")].floats()
        return p.take(p.transpose(by_distance, (1, 0)), p.iota(keys) - positions[:, None] + reach, axis=1)

    def residual(self, x: Value, norm: str, branch: Branch) -> Value:
        return x + branch(self.norm(x, norm)) if "last_norm" in self.family.names else self.norm(x + branch(x), norm)

    def finish(self, x: Value) -> Value:
        return self.norm(x, self.name("last_norm")) if "last_norm" in self.family.names else x

    def norm(self, x: Value, name: str) -> Value:
        name_nodes(name)
        scale, epsilon = self.vector(f"{name}.weight", x), self.sizes.epsilon
        if self.family.is_t5:
            return rms_norm(x, scale, epsilon=epsilon)
        return layer_norm(x, scale, self.vector(f"{name}.bias", x), epsilon=epsilon)

    def split_heads(self, x: Value, name: str, parts: Sequence[str], heads: int, depth: int) -> list[Value]:
        results = self.side_by_side(x, {f"{name}.{part}": heads * depth for part in parts})
        name_nodes(name)
        return [p.reshape(y, (x.shape[0], heads, depth)) for y in results]

    def project(self, x: Value, name: str, count: int) -> list[Value]:
        """The first so many of the queries, the keys and the values."""
        return self.split_heads(x, name, self.family.projections[:count], self.own.heads, self.own.depth)

    def merge(self, mixed: Value, name: str) -> Value:
        return self.linear(shapes.flatten(mixed, 1), f"{name}.{self.family.projections[3]}", self.sizes.width)

    def attend_to_all(self, layer: int, bias: Value | None, x: Value) -> Value:
        name = self.name("self", layer)
        queries, keys, values = (p.transpose(y, (1, 0, 2))[None] for y in self.project(x, name, 3))
        scores = attention.scores(queries, keys, self.scale)
        mixed = attention.weigh(softmax(scores if bias is None else scores + bias[None]), values)
        return self.merge(p.transpose(mixed[0], (1, 0, 2)), name)

    def feed_forward(self, layer: int, x: Value) -> Value:
        name = self.name("up", layer)
        if f"{name}_0.weight" in self.tensors:  # the gated form of later T5 models
            gate = self.activation(self.linear(x, f"{name}_0"))
            inner = gate * self.linear(x, f"{name}_1", int(gate.shape[1]))
        else:
            inner = self.activation(self.linear(x, name))
        return self.linear(inner, self.name("down", layer), self.sizes.width)

    def logits(self, x: Value, embedding: Matrix) -> Value:
        name_nodes("lm_head")
        own = [name for name in HEADS if f"{name}.weight" in self.tensors]
        head = self.vocabulary(own[0], self.sizes.width) if own else embedding
        logits = head(x * self.sizes.width**-0.5 if self.sizes.scales_result else x)
        if "final_logits_bias" in self.tensors:
            logits += self.tensors.get("final_logits_bias", 1, int(logits.shape[1])).floats()
        return logits


def _sinusoids(count: int, width: int) -> np.ndarray:
    """Marian's embedding of positions: all the sines, and then all the cosines."""
    angles = np.arange(count)[:, None] / 10000 ** (np.arange(0, width, 2) / width)
    return np.concatenate([np.sin(angles), np.cos(angles)], 1)[:, :width].astype(np.float32)


def _buckets(count: int, farthest: int, both_ways: bool) -> np.ndarray:
    """T5's bucket for each key from `farthest` before a query to as far after it. Far ones share theirs."""
    offsets = np.arange(-farthest, farthest + 1)
    count, distances = (count // 2, abs(offsets)) if both_ways else (count, np.maximum(-offsets, 0))
    exact = count // 2
    # In float32, as transformers has it: some distances lie right on the edge of a bucket.
    shares = np.log(np.maximum(distances, 1).astype(np.float32) / exact) / math.log(farthest / exact)
    buckets = np.where(
        distances < exact, distances, np.minimum(exact + (shares * (count - exact)).astype(int), count - 1)
    )
    return np.where(offsets > 0, buckets + count, buckets) if both_ways else buckets
