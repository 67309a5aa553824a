"""Tries the encoders and encoder-decoders of the installed transformers, shrunk, in kerf.shard.

usage: encoders.py [--write docs/pytorch.md] [MODEL_TYPE ...]

It fails if one gives a wrong result. `--write` puts the outcome into the page's list.
"""

import inspect
import re
from pathlib import Path

import torch
import transformers
from architectures import WORKS, parse_arguments, try_all
from torch.utils import _pytree as pytree
from transformers.models.auto import modeling_auto

import kerf

TASKS = [
    "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CTC", "AUDIO_CLASSIFICATION",
    "IMAGE_CLASSIFICATION", "ZERO_SHOT_IMAGE_CLASSIFICATION", "VIDEO_CLASSIFICATION",
    "OBJECT_DETECTION", "SEMANTIC_SEGMENTATION", "DEPTH_ESTIMATION", "MASKED_IMAGE_MODELING",
]  # fmt: skip
# The first pattern that matches a key of the default config gives its number, or each of its list.
SIZES = {
    r"((src|tgt|entity|decoder|pronunciation|shape)_)?vocab_size": 139,
    r"(\w+_)?(num_hidden|n|num|(num_)?(en|de)coder)_layers|n_layer|depths?": 2,
    r"(\w+_)?(n_heads?|num_heads|attention_heads|key_value_heads)": 4,
    r"hidden_size|d_model|dim|emb_dim|embedding_size|projection_(dim|size)|conv_dim": 64,
    r"output_hidden_size|pooler_\w+_size|true_hidden_size|intra_bottleneck_size": 64,
    r"head_dim|d_kv|d_head|query_pre_attn_scalar": 16,
    r"\w*intermediate_size|\w*ffn_dim|d_ff|d_inner|hidden_dim": 88,
    r"num_experts|num_conv_pos_embedding_groups": 4,
    r"num_conv_pos_embeddings|local_attention|attention_window|local_radius": 8,
    r"max_source_positions": 24,
    r"num_frames": 4,
    r"num_queries": 20,
}
# Where those rules give no valid config.
DISENTANGLED = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
SETTINGS = {
    "deberta": DISENTANGLED,
    "deberta-v2": DISENTANGLED | {"position_buckets": 8, "share_att_key": True},
    "cvt": {"depth": [1, 2, 3]},
    "esm": {"pad_token_id": 1},
    "funnel": {"architectures": ["FunnelModel"], "block_sizes": [1, 1, 1]},
    "perceiver": {"d_latents": 64, "num_latents": 12, "num_self_attends_per_block": 2},
    "reformer": {"axial_pos_embds_dim": [16, 48], "attn_layers": ["local"] * 2},
    "yolos": {"image_size": [64, 96]},
    "xmod": {"default_language": "en_XX"},
}
RESNET = {"model_type": "resnet", "depths": [1] * 4, "hidden_sizes": [32] * 4, "embedding_size": 16}
UNTRIED = "Not tried, since the script has no small config or no inputs for them"
# From a part of Kerf's message to the reason that the page gives.
REASONS = {
    r"torch.export cannot trace": "torch.export cannot trace them",
    r"depends on the data": "shapes that depend on the values",
    r"": "ops that Kerf lacks",
}


def kinds():
    """Those whose code has no attention, such as ResNet, are left out."""

    def has_attention(kind):
        folder = Path(inspect.getfile(transformers.CONFIG_MAPPING[kind])).parent
        code = "".join(file.read_text("utf-8") for file in folder.glob("modeling_*.py"))
        return re.search(r"^class \w*Attention\(", code, re.MULTILINE)

    names = (getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in TASKS)
    known = set().union(*names) & modeling_auto.MODEL_MAPPING_NAMES.keys()
    return sorted(filter(has_attention, known))


def shrink(config):
    changes = {}
    for key, value in config.to_dict().items():
        size = next((size for keys, size in SIZES.items() if re.fullmatch(keys, key)), None)
        if isinstance(own := getattr(config, key, None), transformers.TimmBackboneConfig):
            changes[key] = RESNET | {"out_indices": list(own.out_indices)}
        elif isinstance(own, transformers.PreTrainedConfig):
            changes[key] = shrink(own)
        elif size and (type(value) is int or key == "vocab_size"):
            changes[key] = min(size, value or size)
        elif size and isinstance(value, list | tuple) and "head" not in key:
            changes[key] = [min(size, own) for own in value]
        elif key in ("out_features", "out_indices") and not hasattr(config, "depths"):
            changes[key] = [1] if key == "out_indices" else None
        elif key.endswith("token_id") and type(value) is int:
            changes[key] = min(value, 2)
        elif key == "layer_types" and value:
            changes[key] = [value[0], value[-1]][: len(value)]
        elif key == "image_size" and type(getattr(config, "patch_size", None)) is int:
            changes[key] = value if hasattr(config, "depths") else 4 * config.patch_size
    return config.to_dict() | changes | {"use_cache": False} | SETTINGS.get(config.model_type, {})


def inputs_of(model, batch=2, tokens=16):
    """Each row of tokens has more padding than the one before."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    seeing, given = getattr(config, "vision_config", config), {}
    if "input_values" in takes:
        shape = [config.max_length, config.num_mel_bins] if hasattr(config, "patch_size") else []
        given["input_values"] = torch.randn(batch, *shape or [4000])
    elif "input_features" in takes:
        names = "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel"
        hearing = getattr(config, "encoder_config", config)
        bins = next(getattr(hearing, name) for name in names if hasattr(hearing, name))
        is_turned = hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions")
        given["input_features"] = torch.randn(batch, *[48, bins][:: -1 if is_turned else 1])
    elif "input_ids" in takes:
        given["input_ids"] = torch.randint(3, 139, (batch, tokens))
        given["attention_mask"] = (
            torch.arange(tokens) < tokens - 3 * torch.arange(batch)[:, None]
        ).long()
    for name in {"pixel_values", "pixel_values_videos"} & takes.keys():
        size = getattr(seeing, "image_size", 64)
        frames = [seeing.num_frames] if hasattr(seeing, "num_frames") else []
        sides = [size] * 2 if type(size) is int else size
        given[name] = torch.randn(batch, *frames, getattr(seeing, "num_channels", 3), *sides)
    if "use_cache" in takes:
        given["use_cache"] = False
    if "decoder_input_ids" in takes:
        given["decoder_input_ids"] = torch.randint(3, 139, (batch, 8))
    return given


def small_model(kind):
    """Fresh weights have no biases and attend evenly, which hides sharding faults; these do not."""
    torch.manual_seed(0)
    default = transformers.AutoConfig.for_model(kind)
    config = type(default).from_dict(shrink(default))
    with torch.device("meta"):
        assert transformers.AutoModel.from_config(config).num_parameters() < 1 << 25, "it is large"
    model = transformers.AutoModel.from_config(config).float().eval()
    for tensor in model.parameters():
        # With less, deep convolutions fade to a constant, and the best of their scores tie.
        gain = 1.3 if tensor.ndim == 4 else 0.5
        tensor += torch.randn_like(tensor) * (
            gain / tensor[0].numel() ** 0.5 if tensor.ndim > 1 else 1 / 8
        )
    return model


def error_of(sharded, model, inputs):
    """Of the worst of the outputs that are floats, relative to its length."""
    got, want = (
        [
            x
            for x in pytree.tree_leaves(own(**inputs))
            if torch.is_tensor(x) and x.is_floating_point()
        ]
        for own in (sharded, model)
    )
    errors = [(x - y).norm() / y.norm() for x, y in zip(got, want, strict=True)]
    return float(torch.stack(errors).max())


@torch.no_grad()
def attempt(kind):
    """The heading under which the page lists it, or None for a wrong result; and details."""
    torch.set_num_threads(1)
    try:
        model = small_model(kind)
        model(**(inputs := inputs_of(model)))
    except Exception as error:
        return UNTRIED, repr(error), None
    try:
        with kerf.shard(model, (), inputs, mesh={"tp": 3}, target="cpu") as sharded:
            worst, blocks = error_of(sharded, model, inputs), sharded.plan["blocks"]
    except kerf.KerfError as error:
        reason = next(words for part, words in REASONS.items() if re.search(part, str(error)))
        return f"Refused: {reason}", str(error), None
    has_heads = any(block["kind"] == "attention" for block in blocks)
    heading = WORKS if has_heads else f"{WORKS}, but the plan has no attention block"
    return heading if worst < 1e-4 else None, f"error {worst:.0e}", None


if __name__ == "__main__":
    arguments = parse_arguments(__doc__)
    try_all(attempt, arguments.kinds or kinds(), arguments)
