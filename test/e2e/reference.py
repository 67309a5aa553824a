"""Holds a bundle's logits against transformers in float64."""

import random
import subprocess
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# Of a position's logits, relative to their length. In f32 every position must be within the bound;
# at 16 bits the median one, since rounding now and then flips which key a head attends to.
BOUNDS = {"f32": 5e-5, "f16": 0.01, "bf16": 0.08}
NEW_TOKENS = 4


def save_checkpoint(config, folder):
    """Fresh weights have no biases and attend evenly, which hides sharding faults; these do not."""
    torch.manual_seed(len(config))
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config)
    )
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            noise = torch.randn_like(tensor)
            if tensor.ndim == 2:
                noise /= model.config.hidden_size**0.5
            else:
                noise = noise / 4 + name.endswith("weight")
            # Values that all three types hold, so that one reference serves each of them.
            tensor.copy_(noise.bfloat16().half())
    model.save_pretrained(folder)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float64, attn_implementation="eager"
    ).eval()


def token_flags(prompts):
    return [word for prompt in prompts for word in ("--tokens", ",".join(map(str, prompt)))]


def parse_lines(output):
    return [[int(token) for token in line.split(",") if token] for line in output.splitlines()]


def check_run(model, case, command):
    """`command` is kerf-run with its launcher, bundle and options. Returns the worst error."""
    draw = random.Random(case.name())
    prompts = [
        draw.choices(range(model.config.vocab_size), k=length)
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
            want = model(torch.tensor([prompt + tokens[:-1]])).logits[0]
        got = logits[f"logits.{index}"]
        assert got.shape == want.shape
        assert got[-NEW_TOKENS:].argmax(1).tolist() == tokens
        errors = (got - want).norm(dim=1) / want.norm(dim=1)
        error = float(errors.max() if case.dtype == "f32" else errors.median())
        assert error < BOUNDS[case.dtype], f"request {index} is off by {error:.2g}"
        worst = max(worst, error)
    return worst
