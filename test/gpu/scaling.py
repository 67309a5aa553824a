"""Llama 3.1 8B at each tp that this host has cards for, as a table to send in."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from safetensors.torch import load_file

# Of the logits against one card's, as the median over the tokens. A wrong split gives about 1.
BOUND = 0.1
WINDOWS = {"KERF_NCCL_WINDOWS": "1"}


def measure(kit, bundle, launcher=(), settings=None, workload=("--prompt=2048", "--generate=64")):
    """Its logits, and its rates."""

    def run(tool, *flags):
        command = [
            *launcher,
            kit / "bin" / tool,
            kit / "bundles" / bundle,
            "--random-weights",
            *flags,
        ]
        return subprocess.check_output(
            [*map(str, command)],
            stdin=subprocess.DEVNULL,
            timeout=200,
            env=os.environ | (settings or {}),
        )

    with tempfile.TemporaryDirectory() as scratch:
        dump = Path(scratch, "logits")
        run("kerf-run", "--tokens", ",".join(map(str, range(16))), "--generate=1", "--logits", dump)
        logits = load_file(dump)["logits.0"].clone()
    return logits, json.loads(run("kerf-bench", *workload, "--repeat=3", "--json"))


def print_table(kit, cards, mpirun, **options):
    want, first = measure(kit, "llama-8b", **options)
    print(f"{cards} of {first['device']}\n")
    print("| tp | Ranks | Error | Decode, tokens/s | Speed-up | Prefill, tokens/s | Speed-up |")
    print("| --- " * 7 + "|")
    runs = [(1, "one", "llama-8b"), (1, "one, reproducible", "llama-8b-reproducible")]
    for ranks in range(2, min(cards, 8) + 1):
        for name, launcher in (("threads", ()), ("MPI", mpirun(ranks))):
            runs.append((ranks, name, f"llama-8b-tp{ranks}", launcher))
            runs.append(
                (ranks, f"{name}, symmetric windows", f"llama-8b-tp{ranks}", launcher, WINDOWS)
            )
    errors = []
    for ranks, name, *how in runs:
        logits, rates = measure(kit, *how, **options)
        errors.append(float(((logits - want).norm(dim=1) / want.norm(dim=1)).median()))
        cells = [
            f"{rates[key]:.0f} | {rates[key] / first[key]:.2f}"
            for key in ("decode_tokens_per_s", "prefill_tokens_per_s")
        ]
        print(f"| {ranks} | {name} | {errors[-1]:.1e} | {' | '.join(cells)} |", flush=True)
    assert all(error < BOUND for error in errors), "some logits differ from one card's"
    return ""
