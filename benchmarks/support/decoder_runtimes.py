"""One interface to each way of running a decoder: `start(tokens)` begins afresh, and `step()` writes a greedy token."""

from __future__ import annotations

import ctypes
import json
from pathlib import Path

import numpy as np
from support.catalog import models_folder

CONTEXT = 1280


class Session:
    """The usual loop around `InferenceSession.run`. `module` is ONNX Runtime or strop's drop-in."""

    def __init__(self, module, folder: Path, threads: int):
        options = module.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = module.InferenceSession(folder / "model.onnx", options)
        self.names = [each.name for each in self.session.get_inputs()]
        pasts = [each for each in self.session.get_inputs() if each.name.startswith("past")]
        genai = folder / "genai_config.json"
        head = json.loads(genai.read_text())["model"]["decoder"]["head_size"] if genai.exists() else None
        self.empty = {each.name: np.zeros((1, each.shape[1], 0, head or each.shape[3]), np.float32) for each in pasts}
        outputs = [each.name for each in self.session.get_outputs()]
        self.presents = {name: outputs.index(name.replace("past_key_values", "present")) for name in self.empty}

    def start(self, tokens):
        self.past, self.length = self.empty, 0
        return self.extend(tokens)

    def step(self):
        self.extend([self.token])

    def extend(self, tokens):
        """The logits of every new position."""
        start, self.length = self.length, self.length + len(tokens)
        feed = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, self.length), np.int64)} | self.past
        if "position_ids" in self.names:
            feed["position_ids"] = np.arange(start, self.length)[None]
        results = self.session.run(None, feed)
        self.past = {name: results[i] for name, i in self.presents.items()}
        self.token = int(results[0][0, -1].argmax())
        return results[0][0]


def onnxruntime_session(folder: Path, threads: int) -> Session:
    import onnxruntime

    return Session(onnxruntime, folder, threads)


def strop_session(folder: Path, threads: int) -> Session:
    import strop.compat.onnxruntime

    return Session(strop.compat.onnxruntime, folder, threads)


class StropGenerate:
    def __init__(self, folder: Path, threads: int):
        import strop

        self.decoder = strop.Decoder(folder, threads=threads)

    def start(self, tokens):
        self.context = self.decoder.context()
        self.token = int(self.context.extend(tokens).argmax())

    def step(self):
        self.token = int(self.context.extend([self.token]).argmax())


class GenAI:
    def __init__(self, folder: Path, threads: int):
        import onnxruntime_genai as genai

        config = genai.Config(str(folder))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        self.genai, self.model = genai, genai.Model(config)

    def start(self, tokens):
        length, parameters = len(tokens) + 200, self.genai.GeneratorParams(self.model)
        parameters.set_search_options(max_length=length, min_length=length, do_sample=False)
        self.generator = self.genai.Generator(self.model, parameters)
        self.generator.append_tokens(tokens)
        self.step()  # which only picks the first token, from the prompt's logits

    def step(self):
        self.generator.generate_next_token()
        self.token = int(self.generator.get_next_tokens()[0])


class LlamaCpp:
    """Q4_0, made from the weights of a Llama on the hub."""

    def __init__(self, name: str, threads: int):
        import llama_cpp as llama

        self.llama, self.quiet = llama, llama.llama_log_callback(lambda *message: None)
        llama.llama_log_set(self.quiet, None)
        llama.llama_backend_init()
        self.model = llama.llama_model_load_from_file(bytes(self._file(name)), llama.llama_model_default_params())
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = CONTEXT, threads, threads
        self.context = llama.llama_init_from_model(self.model, settings)
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))

    def start(self, tokens):
        self.llama.llama_memory_clear(self.llama.llama_get_memory(self.context), False)
        self._extend(tokens)

    def step(self):
        self._extend([self.token])

    def _extend(self, tokens):
        llama, ids = self.llama, (ctypes.c_int32 * len(tokens))(*tokens)
        if status := llama.llama_decode(self.context, llama.llama_batch_get_one(ids, len(ids))):
            raise RuntimeError(f"llama_decode gave {status}")
        logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(self.context, -1), (self.vocabulary,))
        self.token = int(logits.argmax())

    def _file(self, name: str) -> Path:
        path = models_folder() / f"{Path(name).name}-Q4_0.gguf"
        if not path.exists():
            halves, part = path.with_suffix(".f16"), path.with_suffix(".part")
            _write_gguf(name, halves)
            settings = self.llama.llama_model_quantize_default_params()
            settings.ftype, settings.nthread = self.llama.LLAMA_FTYPE_MOSTLY_Q4_0, 1
            if self.llama.llama_model_quantize(bytes(halves), bytes(part), ctypes.byref(settings)):
                raise RuntimeError(f"llama.cpp could not quantise {halves}")
            halves.unlink()
            part.rename(path)
        return path


def _write_gguf(name: str, path: Path) -> None:
    """In float16, with no vocabulary."""
    import gguf
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
    writer, heads = gguf.GGUFWriter(path, "llama"), config["num_attention_heads"]
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names, head = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"]),
        config["hidden_size"] // heads,
    )
    for key, tensor in load_file(hf_hub_download(name, "model.safetensors")).items():
        array = tensor.float().numpy()
        if "q_proj" in key or "k_proj" in key:  # llama.cpp rotates neighbours, not halves of a head
            array = array.reshape(-1, 2, head // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names.get_name(key, (".weight",)), array.astype(np.float16) if array.ndim == 2 else array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
