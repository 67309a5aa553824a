"""Quantises SmolLM2-135M-Instruct with llmcompressor, and compares Kerf's logits.

usage: llm_compressor.py BIN

llmcompressor pins an older transformers, so this needs its own environment, outside CI.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import reference
import torch
import transformers
from cases import Case
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
load = transformers.AutoModelForCausalLM.from_pretrained


def quantize(preset, folder):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size:
        scheme.weights.group_size = 64
    model = load(MODEL, dtype=torch.bfloat16)
    oneshot(
        model=model, recipe=QuantizationModifier(config_groups={"all": scheme}, ignore=["lm_head"])
    )
    model.save_pretrained(folder, save_compressed=True)


def dequantized(folder):
    """A plain model in float64, with the weights as compressed-tensors itself decodes them."""
    settings = transformers.CompressedTensorsConfig(run_compressed=False)
    stored = load(folder, dtype=torch.float32, quantization_config=settings).state_dict()
    model = load(MODEL, dtype=torch.float64, attn_implementation="eager")
    model.load_state_dict({name: stored[name] for name in model.state_dict()})
    return model.eval()


def main(tools):
    for preset in ("W4A16", "W4A16_ASYM", "FP8_DYNAMIC"):
        with tempfile.TemporaryDirectory() as scratch:
            folder, bundle = Path(scratch, "model"), Path(scratch, "bundle")
            quantize(preset, folder)
            model = dequantized(folder)
            for case in (Case(2), Case(5)):
                command = [
                    tools / "kerf-compile",
                    folder,
                    *case.compile_arguments("cpu"),
                    "-o",
                    bundle,
                ]
                subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
                error = reference.check_run(model, case, [tools / "kerf-run", bundle])
                print(f"{preset} at tp={case.tp}: an error of at most {error:.1e}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
