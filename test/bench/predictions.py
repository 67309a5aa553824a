"""The cost model's predictions for this machine, beside measurements.

usage: predictions.py BIN

Each round calibrates anew before each model, since a shared machine's speed drifts.
"""

import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from workloads import SMOLLM2, TINYLLAMA

ROUNDS = 3
PROMPT, GENERATE = 128, 32
MODELS = {
    "SmolLM2 135M": SMOLLM2,
    "Qwen2.5 0.5B": dict(
        model_type="qwen2", vocab_size=151936, hidden_size=896, intermediate_size=4864,
        num_hidden_layers=24, num_attention_heads=14, num_key_value_heads=2,
        tie_word_embeddings=True, dtype="bfloat16",
    ),
    "TinyLlama 1.1B": TINYLLAMA,
}  # fmt: skip
MESHES = ["tp=1", "tp=2", "pp=2", "cp=2"]
WORK = ["--prompt", PROMPT, "--generate", GENERATE]


def measure(tools, scratch, config):
    """By mesh, the predicted and measured seconds of prefill and of a step; and the choice."""

    def run(tool, *words):
        command = [*map(str, [tools / tool, *words, *WORK * ("--calibrate" not in words)])]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout

    def predict(*flags):
        run("kerf-compile", scratch / "config.json", "--hardware", scratch / "profile.json", *flags,
            "--choice-json", scratch / "choice.json", "-o", scratch / "bundle")  # fmt: skip
        return json.loads((scratch / "choice.json").read_text())["plans"][0]

    (scratch / "config.json").write_text(json.dumps(config))
    run("kerf-bench", "--calibrate", "-o", scratch / "profile.json")
    chosen, times = predict("--devices", 2)["options"].removeprefix("--mesh "), {}
    for mesh in dict.fromkeys([*MESHES, chosen]):
        plan = predict("--mesh", *mesh.split())
        rates = json.loads(run("kerf-bench", scratch / "bundle", "--random-weights", "--json"))
        times[mesh] = (plan["first_token_s"], PROMPT / rates["prefill_tokens_per_s"],
                       plan["per_token_s"], 1 / rates["decode_tokens_per_s"])  # fmt: skip
    return times, chosen


def main(tools):
    print("| Model | Mesh | Prefill, ms: predicted | measured | Decode, ms: predicted | measured |")
    print("| --- " * 6 + "|")
    errors, verdicts = defaultdict(list), []
    for name, config in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            rounds = [measure(tools, Path(scratch), config) for _ in range(ROUNDS)]
        totals = {}
        for mesh in dict.fromkeys(mesh for times, _ in rounds for mesh in times):
            rows = [times[mesh] for times, _ in rounds if mesh in times]
            row = [median(column) for column in zip(*rows, strict=True)]
            print(f"| {name} | {mesh} |", *(f"{1e3 * time:.4g} |" for time in row), flush=True)
            errors["prefill"].append(abs(row[0] / row[1] - 1))
            errors["decode"].append(abs(row[2] / row[3] - 1))
            totals[mesh] = row[1] + GENERATE * row[3]
        for chosen in {chosen for _, chosen in rounds}:
            excess = totals[chosen] / min(totals.values()) - 1
            verdicts.append(f"{name}: chose {chosen}, {excess:.0%} slower than the fastest")
    for phase, values in errors.items():
        print(f"{phase}: median error {median(values):.0%}, worst {max(values):.0%}")
    print(*verdicts, sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
