"""GGUF files from transformers' models, quantised by llama.cpp itself, and llama.cpp as a peer that runs them."""

from __future__ import annotations

import ctypes
from pathlib import Path

import gguf
import llama_cpp as llama
import numpy as np

ARCHITECTURES = {"mistral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}  # where the names differ

_quiet = llama.llama_log_callback(lambda *message: None)
llama.llama_log_set(_quiet, None)
llama.llama_backend_init()


def write_gguf(model, path: Path) -> Path:
    """Write a GGUF file in float16, with no vocabulary."""
    config = model.config
    name = ARCHITECTURES.get(config.model_type, config.model_type)
    writer, depth = gguf.GGUFWriter(path, name), model.model.layers[0].self_attn.head_dim
    _add_sizes(writer, config, depth)
    kind = next(kind for kind, each in gguf.MODEL_ARCH_NAMES.items() if each == name)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for key, array in _stacked_experts(model).items():
        if name == "llama" and ("q_proj" in key or "k_proj" in key):  # llama.cpp turns neighbours, not halves of a head
            array = array.reshape(-1, 2, depth // 2, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
        if name.startswith("gemma") and key.endswith("norm.weight"):
            array = array + 1
        is_matrix = array.ndim > 1 and not key.endswith("mlp.gate.weight")
        writer.add_tensor(names.get_name(key, (".weight", ".bias")), array.astype(np.float16) if is_matrix else array)
    _add_rope_scaling(writer, model, depth)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantize(source: Path, form: str, path: Path) -> Path:
    """`form` is one of llama.cpp's names, such as Q4_K_M, or F32."""
    settings, part = llama.llama_model_quantize_default_params(), path.with_suffix(".part")
    settings.ftype, settings.nthread = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{form}", llama.LLAMA_FTYPE_ALL_F32), 1
    settings.allow_requantize = True
    if llama.llama_model_quantize(bytes(source), bytes(part), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not quantise {source}")
    return part.rename(path)


def _add_sizes(writer, config, depth: int) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(depth)
    writer.add_value_length(depth)
    writer.add_rope_dimension_count(int(depth * getattr(config, "partial_rotary_factor", 1)))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_theta)
    optional = {
        "num_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
        "attn_logit_softcapping": writer.add_attn_logit_softcapping,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
    }
    if config.model_type.startswith("gemma"):
        optional["sliding_window"] = writer.add_sliding_window
    for field, add in optional.items():
        if value := getattr(config, field, None):
            add(value)


def _add_rope_scaling(writer, model, depth: int) -> None:
    scaling = getattr(model.config, "rope_scaling", None) or {}
    if (kind := scaling.get("rope_type")) == "llama3":
        plain = model.config.rope_theta ** -(np.arange(0, depth, 2) / depth)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq.numpy()).astype(np.float32))
    elif kind:
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(scaling["factor"])
        writer.add_rope_scaling_orig_ctx_len(scaling.get("original_max_position_embeddings", 0))


def _stacked_experts(model) -> dict[str, np.ndarray]:
    arrays: dict[str, list[np.ndarray]] = {}
    for key, tensor in model.named_parameters():
        layer, experts, rest = key.partition(".experts.")
        arrays.setdefault(layer + experts + rest.partition(".")[2], []).append(tensor.detach().float().numpy())
    return {key: np.stack(each) if ".experts." in key else each[0] for key, each in arrays.items()}


class LlamaCpp:
    """A model in llama.cpp that holds `sequences` at once, of `context` tokens each."""

    def __init__(self, path: Path, threads: int, context: int, sequences: int = 1, flash: bool = False):
        self.model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.flash_attn_type = context * sequences, sequences, int(flash)
        settings.n_threads = settings.n_threads_batch = threads
        self.context = llama.llama_init_from_model(self.model, settings)
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))
        self.batch, self.lengths = llama.llama_batch_init(settings.n_batch, 0, 1), [0] * sequences

    def close(self) -> None:
        llama.llama_batch_free(self.batch)
        llama.llama_free(self.context)
        llama.llama_model_free(self.model)

    def rewind(self, length: int) -> None:
        for sequence in range(len(self.lengths)):
            llama.llama_memory_seq_rm(llama.llama_get_memory(self.context), sequence, length, -1)
        self.lengths = [min(each, length) for each in self.lengths]

    def extend(self, rows, every: bool = False) -> list[np.ndarray]:
        """Add a list of tokens to each sequence. Gives the logits after each list, or after `every` token."""
        batch, count, wanted = self.batch, 0, []
        for sequence, tokens in enumerate(rows):
            for i, token in enumerate(tokens):
                batch.token[count], batch.pos[count] = token, self.lengths[sequence] + i
                batch.n_seq_id[count], batch.seq_id[count][0] = 1, sequence
                batch.logits[count] = every or i == len(tokens) - 1
                wanted += [count] if batch.logits[count] else []
                count += 1
            self.lengths[sequence] += len(tokens)
        batch.n_tokens = count
        if status := llama.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        return [np.ctypeslib.as_array(llama.llama_get_logits_ith(self.context, i), (self.vocabulary,)) for i in wanted]
