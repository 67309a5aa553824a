"""Holds a bundle's logits against transformers in float64."""

import copy
import json
import random
import subprocess
import tempfile
from pathlib import Path

import layouts
import torch
import transformers
from safetensors.torch import load_file, save_file

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# The error of a position's logits, relative to their length: of the median position and the worst.
MEDIAN_BOUNDS = {"f32": 5e-5, "f16": 0.01, "bf16": 0.08}
WORST_BOUNDS = {"f32": 5e-5, "f16": 0.02, "bf16": 0.15}
# At 16 bits, rounding now and then changes which expert a token takes. One position, and one more
# in 50, may then be off by so much.
OTHER_EXPERT_BOUND = 0.5
NEW_TOKENS = 4


def save_checkpoint(config, folder, **saving):
    """Fresh weights have no biases and attend evenly, which hides sharding faults; these do not."""
    torch.manual_seed(len(config))
    config = copy.deepcopy(config)
    quantization = config.pop("quantization_config", None)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config)
    )
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            noise = torch.randn_like(tensor)
            if tensor.ndim >= 2:
                noise /= model.config.get_text_config().hidden_size ** 0.5
            else:
                noise = noise / 4 + name.endswith("weight")
            # Values that all three types hold, so that one reference serves each of them.
            tensor.copy_(noise.bfloat16().half())
        for name, tensor in model.named_buffers():
            # Such as a router's bias. Below zero, its scores would tie with masked groups.
            # MiniMax also stores tables that follow from one another, and those stay so.
            is_table = name.endswith(("_decay", "slope_rate"))
            if tensor.is_floating_point() and name in model.state_dict() and not is_table:
                tensor.copy_((tensor + torch.rand_like(tensor) / 4).bfloat16().half())
    model.save_pretrained(folder, **saving)
    if quantization:
        quantize(Path(folder), quantization)


def quantize(folder, settings):
    """Stores the projections as `settings` say, and their exact values in a folder inside."""
    plain = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    stored = dict(plain)
    for name, tensor in list(plain.items()):
        module = name.removesuffix(".weight")
        # GPT-2 keeps its matrices transposed, but its codes as any other model does.
        is_turned = ".c_" in name and tensor.ndim == 2
        shape = (tensor.T if is_turned else tensor).shape
        if not (module.endswith("_proj") or is_turned):
            continue
        if settings["quant_method"] == "fp8" and "scale_fmt" not in settings:
            written = layouts.rounded_to_fp8(name, tensor, settings["weight_block_size"])
        else:
            written = layouts.write(settings, name, tuple(shape), float(tensor.std()))
        if written:
            del stored[name]
            stored |= {own: part.contiguous() for own, part in written[0].items()}
            plain[name] = (written[1].T if is_turned else written[1]).contiguous()
    config = (folder / "config.json").read_text()
    (folder / "exact").mkdir()
    (folder / "exact/config.json").write_text(config)
    save_file(plain, folder / "exact/model.safetensors")
    save_file(stored, folder / "model.safetensors")
    config = json.loads(config) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))


def load(folder):
    exact = Path(folder, "exact")
    return transformers.AutoModelForCausalLM.from_pretrained(
        exact if exact.exists() else folder, dtype=torch.float64, attn_implementation="eager",
        experts_implementation="eager",
    ).eval()  # fmt: skip


def token_flags(prompts):
    return [word for prompt in prompts for word in ("--tokens", ",".join(map(str, prompt)))]


def parse_lines(output):
    return [[int(token) for token in line.split(",") if token] for line in output.splitlines()]


def check_run(model, case, command):
    """`command` is kerf-run with its launcher, bundle and options. Returns the worst error."""
    draw = random.Random(case.name())
    prompts = [
        draw.choices(range(model.config.get_text_config().vocab_size), k=length)
        for length in (9, case.longest_prompt, 1)
    ]

    def generate(*flags):
        words = [*command, *case.run_flags, *token_flags(prompts), "--ignore-eos", *flags]
        done = subprocess.run(
            [*map(str, words), "--generate", str(NEW_TOKENS)],
            capture_output=True, text=True, timeout=200, stdin=subprocess.DEVNULL,
        )  # fmt: skip
        assert done.returncode == 0, done.stderr
        return parse_lines(done.stdout)

    with tempfile.TemporaryDirectory() as scratch:
        dump = Path(scratch, "logits.safetensors")
        generated = generate("--logits", dump)
        logits = {name: tensor.double() for name, tensor in load_file(dump).items()}
    if case.dtype == "f32":
        assert generate() == generated, "computing only the last logits changed the tokens"

    worst = 0.0
    for index, (prompt, tokens) in enumerate(zip(prompts, generated, strict=True)):
        with torch.no_grad():
            want = model(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits[0]
        got = logits[f"logits.{index}"]
        assert got.shape == want.shape
        assert got[-NEW_TOKENS:].argmax(1).tolist() == tokens
        errors = (got - want).norm(dim=1) / want.norm(dim=1)
        assert errors.median() < MEDIAN_BOUNDS[case.dtype], f"request {index} is off by {errors}"
        has_experts = any(".experts." in name for name, _ in model.named_parameters())
        flips = 1 + len(errors) // 50 if has_experts and case.dtype != "f32" else 0
        errors = errors.sort(descending=True).values
        assert errors[0] < OTHER_EXPERT_BOUND and errors[flips] < WORST_BOUNDS[case.dtype], (
            f"request {index} is off by {errors[: flips + 1]} at its worst positions"
        )
        worst = max(worst, float(errors[0]))
    return worst
