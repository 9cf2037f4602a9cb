"""Text from the folder of a decoder-only language model, as optimum and onnxruntime-genai write it."""

from strop.generation.decoder import Decoder, generate
from strop.generation.stream import Generation

__all__ = ["Decoder", "Generation", "generate"]
