"""TinyLlama at tp=2 with quantised weights, over bf16 and over llama.cpp's Q4_0.

usage: quantized.py BIN
"""

import os
import subprocess
import sys
import tempfile
from ctypes import byref
from pathlib import Path

import footprint
from checkpoints import write_checkpoint, write_gguf
from cpu import CONTESTANT, ROUNDS, Contest, report, started
from workloads import TINYLLAMA


def write_q4_0(model, file):
    """As llama-quantize makes it, which also narrows the embedding and the output head."""
    import llama_cpp as llama

    write_gguf(model, "f16", wide := file.with_suffix(".f16"))
    options = llama.llama_model_quantize_default_params()
    options.ftype = llama.LLAMA_FTYPE_MOSTLY_Q4_0
    if llama.llama_model_quantize(os.fsencode(wide), os.fsencode(file), byref(options)) != 0:
        sys.exit("llama_model_quantize failed")
    wide.unlink()


def main(tools):
    os.environ["KERF_BIN"] = str(tools)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        write_checkpoint(TINYLLAMA, scratch / "model")
        write_q4_0(scratch / "model", scratch / "q4_0.gguf")

        def bundle(name, *flags):
            command = [tools / "kerf-compile", scratch / "model", "--mesh=tp=2", *flags]
            subprocess.run([*command, "-o", scratch / name], check=True, capture_output=True)
            return scratch / name

        with started(*CONTESTANT, "kerf", bundle("bf16"), 2) as wide:
            for codes in ("int4", "fp8"):
                print(f"TinyLlama 1.1B, --quantize {codes}", flush=True)
                packed = bundle(codes, f"--quantize={codes}", "--pack")
                report(
                    "memory, over the files' size plus 10% and 100 MB",
                    footprint.packed(tools, packed),
                )
                with started(*CONTESTANT, "kerf", packed, 2) as narrow:
                    Contest.compare("over bf16", narrow, wide, ROUNDS)
                    if codes == "int4":
                        with started(*CONTESTANT, "llama", scratch / "q4_0.gguf", 2) as peer:
                            Contest.compare("over llama.cpp in Q4_0", narrow, peer, ROUNDS)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
