"""Models with a latent cache or recurrent layers, cut to a few layers, with random weights at tp=2.

usage: states.py BIN [START_OF_A_NAME [decode|prefill|length ...]]
"""

import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from cpu import CONTESTANT, ROUNDS, SLOW_ROUNDS, report, started

import kerf

# With so few layers, the real vocabulary would be most of the work.
CUT = dict(
    vocab_size=32000, max_position_embeddings=16384, tie_word_embeddings=False, dtype="bfloat16"
)
DELTA_RULE = CUT | dict(
    model_type="qwen3_5_moe_text", hidden_size=2048, num_hidden_layers=4, head_dim=256,
    layer_types=["linear_attention"] * 3 + ["full_attention"], num_attention_heads=16,
    num_key_value_heads=2, linear_num_key_heads=16, linear_num_value_heads=32, num_experts=128,
    num_experts_per_tok=8, moe_intermediate_size=512, shared_expert_intermediate_size=512,
)  # fmt: skip
MAMBA = CUT | dict(
    model_type="nemotron_h", hidden_size=4096, intermediate_size=21504, mamba_num_heads=128,
    mamba_head_dim=64, n_groups=8, ssm_state_size=128, num_attention_heads=32,
    num_key_value_heads=8,
    layers_block_type=["linear_attention", "mlp", "linear_attention", "full_attention"],
)  # fmt: skip
MODELS = {
    "DeepSeek-V2-Lite, 4 layers": CUT | dict(
        model_type="deepseek_v2", hidden_size=2048, intermediate_size=10944, num_hidden_layers=4,
        first_k_dense_replace=1, num_attention_heads=16, num_key_value_heads=16, q_lora_rank=None,
        kv_lora_rank=512, n_routed_experts=64, n_shared_experts=2, num_experts_per_tok=6,
        moe_intermediate_size=1408, n_group=1, topk_group=1,
    ),
    "Qwen3.5 35B-A3B, 4 layers of 128 experts": DELTA_RULE,
    "Nemotron-H 8B, 4 layers": MAMBA,
    "Granite 4.0 H Tiny, 4 layers": CUT | dict(
        model_type="granitemoehybrid", hidden_size=1536, num_hidden_layers=4, intermediate_size=512,
        layer_types=["linear_attention"] * 3 + ["full_attention"], num_attention_heads=12,
        num_key_value_heads=4, mamba_n_heads=48, mamba_d_head=64, mamba_d_state=128,
        num_local_experts=64, num_experts_per_tok=6, shared_intermediate_size=1024,
    ),
}  # fmt: skip
WITHOUT_ATTENTION = {
    "Qwen3.5": DELTA_RULE | dict(num_hidden_layers=2, layer_types=["linear_attention"] * 2),
    "Nemotron-H": MAMBA | dict(layers_block_type=["linear_attention"] * 2),
}
PROMPT, GENERATE = 128, 32


def is_expert(name, weight):
    return ".experts." in name or ("moe." in name and len(weight["shape"]) == 3)


def decode_bytes(config, plan):
    """The matrices but the embedding, the chosen experts, each slot twice, and the cache."""
    keys = ("n_routed_experts", "num_experts", "num_local_experts")
    experts = next((config[key] for key in keys if key in config), 1)
    chosen = config.get("num_experts_per_tok", 1) / experts
    weights = sum(
        2
        * math.prod(weight["shape"])
        * (chosen if is_expert(name, weight) else "embed" not in name)
        for name, weight in plan["weights"].items()
    )
    return weights + sum(
        2 * rank["state_bytes_per_request"] + (PROMPT + GENERATE / 2) * rank["kv_bytes_per_token"]
        for rank in plan["ranks"]
    )


class Contest:
    def __init__(self, tools, config, scratch):
        self.tools, self.config, self.file = tools, config, scratch / "config.json"
        self.file.write_text(json.dumps(config))
        self.plan = kerf.compile(self.file, scratch / "bundle", mesh={"tp": 2})

    def rates(self, prompt, generate, repeat=2):
        command = [self.tools / "kerf-bench", self.file.with_name("bundle"), "--random-weights"]
        flags = [
            "--threads=2",
            f"--prompt={prompt}",
            f"--generate={generate}",
            f"--repeat={repeat}",
        ]
        figures = json.loads(subprocess.check_output([*command, *flags, "--json"]))
        return figures["prefill_tokens_per_s"], figures["decode_tokens_per_s"]

    def decode(self):
        work = decode_bytes(self.config, self.plan)
        with started(self.tools / "kerf-cpu-limits", 2) as probe:
            rounds = [(probe(), self.rates(PROMPT, GENERATE)[1], probe()) for _ in range(ROUNDS)]
        shares = [2 * rate * work / (a["bytes_per_s"] + b["bytes_per_s"]) for a, rate, b in rounds]
        report("decode, of the read bandwidth", shares, ".0%")

    def prefill(self):
        for dtype in ("bfloat16", "float32"):
            with started(*CONTESTANT, "transformers", self.file, dtype, 2) as peer:
                for prompt in (128, 512):
                    ratios = [
                        self.rates(prompt, 2)[0] / peer(prompt, 1)[0] for _ in range(SLOW_ROUNDS)
                    ]
                    report(f"prefill of {prompt}, over transformers in {dtype}", ratios)

    def length(self):
        ratios = [self.rates(100, 128)[1] / self.rates(8000, 128, 1)[1] for _ in range(SLOW_ROUNDS)]
        report("time of a step after 8,000 tokens, over that after 100", ratios)


def main(tools, wanted="", *parts):
    os.environ["KERF_BIN"] = str(tools)
    runs = [(name, config, ["decode", "prefill"]) for name, config in MODELS.items()]
    runs += [(f"{name}, no attention", own, ["length"]) for name, own in WITHOUT_ATTENTION.items()]
    for name, config, own in runs:
        if name.startswith(wanted) and (chosen := [part for part in own if part in (parts or own)]):
            print(name, flush=True)
            with tempfile.TemporaryDirectory() as scratch:
                contest = Contest(tools, config, Path(scratch))
                for part in chosen:
                    getattr(contest, part)()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
