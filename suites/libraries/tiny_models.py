"""Hugging Face's architectures at a tiny size, with random weights, as optimum exports them."""

import tokenizers
import torch
import transformers
from optimum.exporters.onnx import onnx_export_from_model

WORDS = ["<pad>", "<s>", "</s>", "<unk>", *[f"w{i}" for i in range(92)]]
TOKENS = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
LAYERS |= {"initializer_range": 0.3, "max_position_embeddings": 256}
SEQUENCES = {"decoder_start_token_id": 1, "d_model": 32}
MODELS = {
    "classifier": ("BertForSequenceClassification", "text-classification", LAYERS),
    "encoder": ("BertModel", "feature-extraction", LAYERS),
    "llama": ("LlamaForCausalLM", "text-generation-with-past", LAYERS | {"hidden_size": 64, "num_key_value_heads": 2}),
    "gpt2": ("GPT2LMHeadModel", "text-generation-with-past", LAYERS),
    "t5": (
        "T5ForConditionalGeneration",
        "text2text-generation-with-past",
        SEQUENCES | {"num_layers": 1, "num_heads": 2, "d_kv": 16, "d_ff": 64},
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        "automatic-speech-recognition-with-past",
        SEQUENCES
        | {"num_mel_bins": 8, "begin_suppress_tokens": None, "init_std": 0.3}
        | {
            f"{side}_{name}": size
            for side in ("encoder", "decoder")
            for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 64))
        },
    ),
}


def made(name):
    kind, _, sizes = MODELS[name]
    torch.manual_seed(0)
    architecture = getattr(transformers, kind)
    return architecture(architecture.config_class(**TOKENS, **sizes)).eval()


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = dict(zip(["pad_token", "bos_token", "eos_token", "unk_token"], WORDS))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def export(name, folder):
    onnx_export_from_model(made(name), folder, task=MODELS[name][1], do_validation=False)
    tokenizer().save_pretrained(folder)
    return folder
