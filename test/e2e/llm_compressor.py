"""Quantises SmolLM2-135M-Instruct with llmcompressor, and compares Kerf's logits.

usage: llm_compressor.py BIN

llmcompressor pins an older transformers, so this needs its own environment, outside CI.
"""

import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import reference
import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from safetensors.torch import load_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The sky is blue because air scatters short waves of light more than long ones. At dusk the "
    "light crosses far more air, so that little of the blue is left, and the sun looks red."
)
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


def logits(tools, folder, ranks, tokens):
    bundle, dump = folder.with_name("bundle"), folder.with_name("logits")
    for tool, *arguments in [
        ("kerf-compile", folder, f"--mesh=tp={ranks}", "--dtype=f32", "-o", bundle),
        ("kerf-run", bundle, *reference.token_flags([tokens]), "--generate=1", "--logits", dump),
    ]:
        subprocess.run([tools / tool, *arguments], check=True, stdout=subprocess.DEVNULL)
    return load_file(dump)["logits.0"].double()


@torch.no_grad()
def main(tools):
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT).input_ids
    for preset in ("W4A16", "W4A16_ASYM", "FP8_DYNAMIC"):
        with tempfile.TemporaryDirectory() as scratch:
            quantize(preset, folder := Path(scratch, "model"))
            model = dequantized(folder)
            # Few rows and many take different kernels.
            for ranks, length in itertools.product((2, 5), (4, len(tokens))):
                want = model(torch.tensor([tokens[:length]])).logits[0]
                got = logits(tools, folder, ranks, tokens[:length])
                error = ((got - want).norm(dim=1) / want.norm(dim=1)).max()
                print(f"{preset}, tp={ranks}, {length} tokens: an error of {error:.1e}", flush=True)
                assert error < reference.WORST_BOUNDS["f32"]


if __name__ == "__main__":
    main(Path(sys.argv[1]))
