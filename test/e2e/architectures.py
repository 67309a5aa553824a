"""Tries every decoder-only architecture of the installed transformers, shrunk, against its logits.

usage: architectures.py [--write docs/models.md] [MODEL_TYPE ...]

It fails if one gives a wrong result, or has an op that CI's sample lacks. `--write` puts the
outcome into the page's list.
"""

import argparse
import os
import re
import sys
import tempfile
import textwrap
from collections import defaultdict
from multiprocessing import get_context
from pathlib import Path

import reference
import torch
import transformers
from cases import Case
from conftest import BIN
from transformers.models.auto import modeling_auto

import kerf
from kerf.frontends import export_ir

# Together they have every op that any architecture has.
SAMPLE = [
    "apertus", "bamba", "dory", "falcon_mamba", "flint", "gemma2", "gemma3n_text", "gpt_oss",
    "kimi_linear", "llama4_text", "longcat_flash", "ministral3", "mpt", "olmo", "qwen3_next",
    "deepseek_v32", "inkling2_text", "qwen4_text", "mamba2",
]  # fmt: skip
LAYERS = 4
# The first pattern that matches a key of the default config gives its number.
SIZES = {
    r"(unpadded_)?vocab_size(_per_layer_input)?": 139,
    r"(num_hidden_|num_|n_)layers?|num_blocks": LAYERS,
    r"hidden_size|d_model|n_embd|embedding_dim|word_embed_proj_dim|lru_width": 64,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len": 320,
    r".*(window|window_size|chunk_size)|index_topk": 12,
    r"(swa_)?num_key_value_heads|kv_n_heads|linear_num_key_heads": 2,
    r"(swa_)?num_attention_heads|n_heads?|num_heads|linear_num_(value_)?heads": 4,
    # With fewer, many of an indexer's scores would tie at 0.
    r"index(er)?_n_heads": 24,
    r"indexer_budget": 12,
    r"qk_rope_head_dim|rotary_dim": 8,
    r"global_head_dim": 32,
    r"(?!mamba|qk_head).*head_dim|kv_channels|hidden_size_per_layer_input|.*_rank": 16,
    r"(moe|expert|shared).*(intermediate|hidden)_size": 40,
    r".*intermediate_size.*|ffn_dim|ffn_hidden_size|dff": 88,
    r"(moe_)?num(_local)?_experts|n_routed_experts": 8,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|zero_expert_num|num_kv_shared_layers": 2,
    r"n_shared_experts|n_group|topk_group|num_expert_group": 1,
    r"first_k_dense_replace|num_dense_layers": 1,
}
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
ZAMBA = {
    "layers_block_type": ["linear_attention", "hybrid"] * 2, "num_key_value_heads": 4,
    "attention_head_dim": 32, "attention_hidden_size": 128, "kv_channels": 32,
}  # fmt: skip
# Where those rules give no valid config, or leave out a kind of layer that real checkpoints have.
SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 900.0, "clip_qkv": 4.0}},
    # It divides its parameters by this, which would make the random ones huge.
    "dory": {"initializer_range": 1.0},
    "gemma4_text": {"global_head_dim": 32},
    "gemma4_unified_text": {"global_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], LAYERS // 2]]},
    "granitemoehybrid": HYBRID,
    "inkling2_loop_text": {
        "num_hidden_layers": 7,
        "layer_types": ["hybrid_sliding", "hybrid"] * 3 + ["hybrid"],
        "mlp_layer_types": None,
        "n_layers_per_attn_res_block": 2,
        "loop_layer_index_start": 2,
        "loop_layer_index_end": 6,
        "loop_num_passes": 3,
    },
    "jamba": {"attn_layer_period": 4, "attn_layer_offset": 2},
    "kimi_linear": HYBRID,
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm3": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8, "n_groups": 2},
    # transformers zeroes the padding token's row after it has loaded this model.
    "youtu": {"pad_token_id": None},
    "zamba": ZAMBA,
    "zamba2": ZAMBA,
}
SETTINGS_OF_OPS = (
    r"\b(?:alibi|chunked|interleaved|relative|sinks|soft_cap|sparse|stacked|transposed|values"
    r"|window)\b"
)
WORKS, UNTRIED = "Work", "Not tried, since transformers does not run them at this size"
# From a part of Kerf's message to the reason that the page gives.
REASONS = {
    r"see later ones": "tokens see later ones",
    r"across tokens": "other ops that mix tokens",
    r"request's length|depends on values": "code that changes with the length or the values",
    r"does not know|with a mask": "a setting of attention or experts that Kerf lacks",
    r"": "other ops that Kerf lacks",
}


def decoders():
    others = {
        *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    }
    return [
        kind
        for kind in sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - others)
        if "text_config" not in transformers.CONFIG_MAPPING[kind].sub_configs
    ]


def shrink(settings, layers):
    """The changes that make a config small. A list with an entry for each layer keeps its ends."""
    changes = {}
    for key, value in settings.items():
        size = next((size for keys, size in SIZES.items() if re.fullmatch(keys, key)), None)
        is_needed = value is None and re.search("_experts|key_value_heads|^head_dim", key)
        if size and (is_needed or (type(value) is int and value > 0)):
            changes[key] = min(size, value or size)
        elif isinstance(value, list) and len(value) == layers > LAYERS:
            changes[key] = [value[0], value[-1]] * (LAYERS // 2)
            changes[key] = [size] * LAYERS if size else changes[key]
        elif key.endswith("_config") and isinstance(value, dict) and "layer" not in key:
            changes[key] = value | shrink(value, layers)
    return changes


def small_config(kind, **settings):
    default = transformers.AutoConfig.for_model(kind)
    changes = shrink(default.to_dict(), getattr(default, "num_hidden_layers", 0))
    if "kv_lora_rank" in changes:
        changes.pop("head_dim", None)
        changes["num_key_value_heads"] = changes["num_attention_heads"]
    changes.pop("attention_layers", None)
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return {"model_type": kind} | changes | ids | SETTINGS.get(kind, {}) | settings


def ops_of(text):
    """With the function of each map, and the attributes that choose another kernel."""
    named = re.findall(r"= kerf\.(\w+(?: [a-z_]+\b)?)", text)
    return {*named, *re.findall(SETTINGS_OF_OPS, text)}


def attempt(kind):
    """The heading under which the page lists it, or None for a wrong result; details; its ops."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder, file, bundle = (Path(scratch, name) for name in ("model", "model.mlir", "bundle"))
        try:
            config = small_config(kind)
            with torch.device("meta"):
                probe = transformers.AutoModelForCausalLM.from_config(
                    transformers.AutoConfig.for_model(**config)
                )
            assert probe.num_parameters() < 1 << 25, "it stays large"
            reference.save_checkpoint(config, folder)
            model = reference.load(folder)
            model(torch.tensor([[3, 4, 5]]), use_cache=False)
        except Exception as error:
            return UNTRIED, repr(error), set()
        try:
            file.write_text(text := export_ir(folder, "export", "f32"))
            kerf.compile(file, bundle, weights=folder, mesh={"tp": 3})
            # The export of a model in 16 bits has other ops.
            kerf.compile(folder, Path(scratch, "narrow"), frontend="export", dtype="bf16")
        except kerf.KerfError as error:
            reason = next(words for part, words in REASONS.items() if re.search(part, str(error)))
            return f"Refused: {reason}", str(error), set()
        try:
            case = Case(3, run_flags=("--step-tokens", "16"))
            worst = reference.check_run(model, case, [BIN / "kerf-run", bundle])
            return WORKS, f"error {worst:.0e}", ops_of(text)
        except AssertionError as error:
            return None, repr(error), set()


def write_list(page, outcomes):
    lines = [f"With transformers {transformers.__version__}:", ""]
    for heading in sorted(
        outcomes, key=lambda own: (not own.startswith(WORKS), own.startswith("Not"), own)
    ):
        text = f"- **{heading}** ({len(outcomes[heading])}): {', '.join(outcomes[heading])}"
        lines += textwrap.wrap(text, 100, subsequent_indent="  ", break_on_hyphens=False)
    start, end = "<!-- architectures -->", "<!-- end -->"
    before, rest = page.read_text().split(start)
    page.write_text("\n".join([before + start, *lines, rest[rest.index(end) :]]))


def complete_sample(ops):
    """Few architectures that have the ops which the sample lacks."""
    missing, more = set().union(*ops.values()).difference(*map(ops.get, SAMPLE)), []
    while missing:
        more.append(max(ops, key=lambda kind: len(ops[kind] & missing)))
        missing -= ops[more[-1]]
    return more


def try_all(attempt, kinds, arguments):
    """Returns the last of each attempt's results. The first is None for a wrong result."""
    outcomes, found = defaultdict(list), {}
    with get_context("spawn").Pool(min(len(os.sched_getaffinity(0)), 8)) as pool:
        for kind, (heading, detail, found[kind]) in zip(
            kinds, pool.imap(attempt, kinds), strict=True
        ):
            print(f"{kind}: {heading or 'WRONG'}: {' '.join(detail.split())[:200]}", flush=True)
            outcomes[heading].append(kind)
    if None in outcomes:
        sys.exit(f"wrong results: {', '.join(outcomes[None])}")
    if arguments.write:
        write_list(arguments.write, outcomes)
    return found


def parse_arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("kinds", nargs="*")
    parser.add_argument("--write", type=Path)
    return parser.parse_args()


def main():
    arguments = parse_arguments(__doc__)
    ops = try_all(attempt, arguments.kinds or decoders(), arguments)
    if not arguments.kinds and (more := complete_sample(ops)):
        sys.exit(f"SAMPLE lacks some ops; add {more}")


if __name__ == "__main__":
    main()
