"""Write a Hugging Face decoder as ONNX, in four forms: `python benchmarks/decoder_files.py [MODEL [FORM...]]`.

MODEL is a name on the hub or a folder. The exporters need the `decoders` extra, in an environment of its own.
"""

from __future__ import annotations

import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock
from support.catalog import models_folder

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def decoder_folder(form: str, model: str = SMOLLM2) -> Path:
    """The folder with `model.onnx` and the tokenizer, made in STROP_MODELS_DIR on first use."""
    folder = models_folder() / f"{Path(model).name}-{form}"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            part = Path(f"{folder}.part")
            shutil.rmtree(part, ignore_errors=True)
            FORMS[form](model, part)
            part.rename(folder)
    return folder


def _genai(model: str, folder: Path) -> None:
    """GroupQueryAttention, and 4-bit weights that meet 8-bit activations."""
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i" if Path(model).is_dir() else "-m", model]
    command += ["-p", "int4", "-e", "cpu", "-o", str(folder), "-c", str(folder / "downloads")]
    subprocess.run([*command, "--extra_options", "hf_token=false", "int4_accuracy_level=4"], check=True)
    shutil.rmtree(folder / "downloads", ignore_errors=True)


def _float(model: str, folder: Path) -> None:
    from optimum.exporters.onnx import main_export

    main_export(model, folder, task="text-generation-with-past", do_validation=False)


def _nbits(model: str, folder: Path) -> None:
    """The float export with MatMulNBits: 4 bits in blocks of 32, which meet 8-bit activations."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(
        str(_all_but_the_graph(model, folder)), block_size=32, is_symmetric=True, accuracy_level=4
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(folder / "model.onnx"))


def _int8(model: str, folder: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(_all_but_the_graph(model, folder), folder / "model.onnx")


def _all_but_the_graph(model: str, folder: Path) -> Path:
    """Copy the float export's other files, and give its graph."""
    source = decoder_folder("float", model)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model.onnx*"))
    return source / "model.onnx"


FORMS = {"genai": _genai, "float": _float, "nbits": _nbits, "int8": _int8}

if __name__ == "__main__":
    name, *forms = sys.argv[1:] or [SMOLLM2]
    for each in forms or FORMS:
        print(decoder_folder(each, name))
