"""Kerf on two ranks and two threads beside this machine's limits, and the time to compile.

usage: cpu.py BIN
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workloads import LLAMA_405B, SMOLLM2, TINYLLAMA, decode_bytes, prefill_flops

THREADS, ROUNDS = 2, 7


def output(*command):
    return json.loads(
        subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE).stdout
    )


def compile_model(tools, config, ranks, scratch, *flags):
    """Returns the seconds taken, and the peak memory in bytes."""
    (scratch / "config.json").write_text(json.dumps(config))
    start = time.monotonic()
    command = [tools / "kerf-compile", scratch, "--mesh", f"tp={ranks}", *flags]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit("kerf-compile failed")
    return time.monotonic() - start, usage.ru_maxrss * 1024


def spread(values, form):
    low, middle, high = (format(pick(values), form) for pick in (min, statistics.median, max))
    return f"{middle} ({low} to {high})"


def main(tools, scratch):
    bundle = scratch / "bundle"
    for name, config in {"TinyLlama 1.1B": TINYLLAMA, "SmolLM2 135M": SMOLLM2}.items():
        compile_model(tools, config, 2, scratch, "-o", bundle)
        bench = [tools / "kerf-bench", bundle, "--random-weights", "--threads", THREADS, "--json"]
        # A shared machine's limits drift, so each run is compared with a measurement beside it.
        rounds = [
            output(tools / "kerf-cpu-limits", THREADS) | output(*bench, "--repeat", 1)
            for _ in range(ROUNDS)
        ]
        print(f"{name} on {rounds[0]['device']}")
        for kind, limit, unit, work in [
            ("decode", "bytes_per_s", "GB/s", decode_bytes(config)),
            ("prefill", "flops", "GFLOP/s", prefill_flops(config)),
        ]:
            rates, limits = ([r[key] for r in rounds] for key in (f"{kind}_tokens_per_s", limit))
            shares = [rate * work / most for rate, most in zip(rates, limits, strict=True)]
            print(f"  {kind}: {spread(rates, '.1f')} tokens/s, {spread(shares, '.0%')} of "
                  f"{spread([most / 1e9 for most in limits], '.0f')} {unit}")  # fmt: skip
    print("Llama 3.1 405B at tp=16")
    for name, flags in {
        "plan": ["--no-verify"],
        "and verify": [],
        "and bundle": ["-o", bundle],
    }.items():
        runs = [compile_model(tools, LLAMA_405B, 16, scratch, *flags) for _ in range(ROUNDS)]
        seconds, memory = zip(*runs, strict=True)
        print(f"  {name}: {spread(seconds, '.2f')} s, {max(memory) / 1e6:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
