"""Kerf on two ranks and two threads beside this machine's limits, and the time to compile.

usage: cpu.py BIN
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workloads import LLAMA_405B, SMOLLM2, TINYLLAMA, decode_bytes, prefill_flops

THREADS = 2


def output(*command):
    return json.loads(
        subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE).stdout
    )


def compile_bundle(tools, config, ranks, scratch):
    """Returns the bundle, the seconds taken, and the peak memory in bytes."""
    (scratch / "config.json").write_text(json.dumps(config))
    bundle, start = scratch / "bundle", time.monotonic()
    command = [tools / "kerf-compile", scratch, "--mesh", f"tp={ranks}", "-o", bundle]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit("kerf-compile failed")
    return bundle, time.monotonic() - start, usage.ru_maxrss * 1024


def main(tools, scratch):
    for name, config in {"TinyLlama 1.1B": TINYLLAMA, "SmolLM2 135M": SMOLLM2}.items():
        bundle, _, _ = compile_bundle(tools, config, 2, scratch)
        machine = output(tools / "kerf-cpu-limits", THREADS)
        run = output(
            tools / "kerf-bench", bundle, "--random-weights", "--threads", THREADS, "--json"
        )
        print(f"{name} on {run['device']}, which reads {machine['bytes_per_s'] / 1e9:.1f} GB/s and "
              f"peaks at {machine['flops'] / 1e9:.0f} GFLOP/s")  # fmt: skip
        limits = {
            "decode": machine["bytes_per_s"] / decode_bytes(config),
            "prefill": machine["flops"] / prefill_flops(config),
        }
        for kind, limit in limits.items():
            rate, (low, high) = run[f"{kind}_tokens_per_s"], run[f"{kind}_range"]
            print(f"  {kind}: {rate:.1f} tokens/s ({low:.1f} to {high:.1f}), "
                  f"{rate / limit:.0%} of the limit")  # fmt: skip
    _, seconds, memory = compile_bundle(tools, LLAMA_405B, 16, scratch)
    print(f"Llama 3.1 405B to a tp=16 bundle: {seconds:.2f} s, {memory / 1e6:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
