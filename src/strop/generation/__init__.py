"""Text from a language model: a name on the Hugging Face hub, safetensors, a GGUF file or an export."""

from strop.generation.decoder import Decoder, generate
from strop.generation.stream import Generation

__all__ = ["Decoder", "Generation", "generate"]
