"""What --quantize costs SmolLM2-135M-Instruct, on English text that any Debian has.

usage: perplexity.py BIN
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

import kerf

MODEL, WINDOW = "HuggingFaceTB/SmolLM2-135M-Instruct", 512
TEXTS = [Path("/usr/share/common-licenses", name) for name in ("GPL-3", "MPL-2.0", "GFDL-1.3")]


def loss(tools, bundle, tokens):
    dump = bundle.with_name("logits")
    flags = ["--tokens", ",".join(map(str, tokens.tolist())), "--generate=1", "--logits", dump]
    subprocess.run([tools / "kerf-run", bundle, *flags], check=True, capture_output=True)
    return torch.nn.functional.cross_entropy(load_file(dump)["logits.0"][:-1], tokens[1:])


def main(tools):
    os.environ["KERF_BIN"] = str(tools)
    text = " ".join(word for file in TEXTS for word in file.read_text().split())
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(text).input_ids)
    windows = ids[: len(ids) // WINDOW * WINDOW].view(-1, WINDOW)
    print(f"{windows.numel()} tokens, in windows of {WINDOW}")
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch, "bundle")
        for codes in (None, "fp8", "int4"):
            kerf.compile(MODEL, bundle, mesh={"tp": 2}, target="cpu", quantize=codes)
            mean = torch.stack([loss(tools, bundle, window) for window in windows]).mean()
            print(f"  {codes or 'bf16'}: a perplexity of {mean.exp():.2f}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
