"""Exported models at tp=2, each beside the nearest model that has an importer.

usage: exports.py BIN [START_OF_A_NAME [ROUNDS]]

A shared machine's speed drifts, so each ratio is of runs that follow each other.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from figures import spread
from workloads import SMOLLM2, TINYLLAMA

import kerf

ROUNDS = 21
EXPERTS = SMOLLM2 | dict(
    hidden_size=1024, num_hidden_layers=8, num_attention_heads=16, num_key_value_heads=4,
    head_dim=64, moe_intermediate_size=384,
)  # fmt: skip
# The exported config, and its twin.
PAIRS = {
    "TinyLlama 1.1B": (TINYLLAMA, TINYLLAMA),
    "SmolLM2 135M": (SMOLLM2, SMOLLM2),
    "Cohere's layer norms, over Qwen3": (
        SMOLLM2 | dict(model_type="cohere", use_qk_norm=True),
        SMOLLM2 | dict(model_type="qwen3", head_dim=64),
    ),
    # Seven chosen experts and a shared one are as much work as eight.
    "GLM-4 MoE's router, over Qwen3 MoE": (
        EXPERTS | dict(
            model_type="glm4_moe", n_routed_experts=64, num_experts_per_tok=7, n_shared_experts=1,
            n_group=8, topk_group=4, first_k_dense_replace=0, use_qk_norm=True,
        ),
        EXPERTS | dict(model_type="qwen3_moe", num_experts=64, num_experts_per_tok=8),
    ),
}  # fmt: skip


def main(scratch, tools, wanted="", count=ROUNDS):
    def rates(frontend):
        command = [tools / "kerf-bench", scratch / frontend, "--random-weights", "--json"]
        flags = ["--threads=2", "--prompt=128", "--generate=24", "--repeat=2"]
        return json.loads(subprocess.check_output([*command, *flags]))

    os.environ["KERF_BIN"] = str(tools)
    frontends, file = ["export", "importer"], scratch / "config.json"
    for name, configs in PAIRS.items():
        if not name.startswith(wanted):
            continue
        for frontend, config in zip(frontends, configs, strict=True):
            file.write_text(json.dumps(config))
            kerf.compile(file, scratch / frontend, frontend=frontend, mesh={"tp": 2})
        rounds = [
            {frontend: rates(frontend) for frontend in frontends[:: (-1) ** turn]}
            for turn in range(int(count))
        ]
        for phase in ("prefill", "decode"):
            key = f"{phase}_tokens_per_s"
            ratios = [each["export"][key] / each["importer"][key] for each in rounds]
            print(f"{name}, {phase}: {spread(ratios, '.2f')}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), Path(sys.argv[1]), *sys.argv[2:])
