"""Llama 3.1 8B on one GPU: Kerf, transformers, and the card's own limits, in one run.

usage: gpu.py KERF_BENCH BUNDLE INT4_BUNDLE
"""

import json
import statistics
import subprocess
import sys

import torch
import transformers
from workloads import LLAMA_8B, decode_bytes, prefill_flops

PREFILL, CONTEXT, GENERATE = 2048, 128, 64
TARGETS = {"decode": 0.8, "prefill": 0.6, "int4": 2.5}


def seconds(work, repeat):
    """The median, after a warm-up."""
    times = []
    for _ in range(repeat + 2):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times[2:])


def card_limits():
    """Bytes a second that a copy reads and writes, and FLOP/s of a large bf16 GEMM."""
    source = torch.randn(1 << 30, device="cuda")
    target = torch.empty_like(source)
    bandwidth = 2 * source.nbytes / seconds(lambda: target.copy_(source), 10)
    a, b = (torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    return bandwidth, 2 * 8192**3 / seconds(lambda: a @ b.T, 10)


@torch.no_grad()
def transformers_rates():
    config = transformers.AutoConfig.for_model(**LLAMA_8B)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompt = torch.randint(config.vocab_size, (1, PREFILL), device="cuda")
    prefill = PREFILL / seconds(lambda: model(prompt, logits_to_keep=1), 5)

    cache = transformers.StaticCache(config=config, max_cache_len=CONTEXT + GENERATE + 16)
    token = model(prompt[:, :CONTEXT], past_key_values=cache).logits[:, -1:].argmax(-1)
    position = torch.full((1, 1), CONTEXT, device="cuda")
    slots = torch.arange(CONTEXT + GENERATE + 16, device="cuda").view(1, 1, 1, -1)

    def step():
        output = model(
            token, position_ids=position, attention_mask=slots <= position, past_key_values=cache
        )
        token.copy_(output.logits.argmax(-1))
        position.add_(1)

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return prefill, 1 / seconds(graph.replay, GENERATE)


def kerf_rates(bench, bundle, prompt, batch=1):
    flags = ["--prompt", prompt, "--generate", GENERATE, "--batch", batch]
    command = [bench, bundle, "--random-weights", "--json", *map(str, flags)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main(bench, bundle, int4_bundle):
    bandwidth, flops = card_limits()
    torch.cuda.empty_cache()
    print(f"{torch.cuda.get_device_name()}: copies {bandwidth / 1e12:.2f} TB/s, "
          f"multiplies {flops / 1e12:.0f} TFLOP/s")  # fmt: skip
    short, long = (kerf_rates(bench, bundle, prompt) for prompt in (CONTEXT, PREFILL))
    batched = kerf_rates(bench, bundle, CONTEXT, batch=32)
    limits = {
        "decode": bandwidth / decode_bytes(LLAMA_8B),
        "prefill": flops / prefill_flops(LLAMA_8B),
    }

    def show(label, kind, run):
        rate, (low, high) = run[f"{kind}_tokens_per_s"], run[f"{kind}_range"]
        share = f"{rate / run['batch'] / limits[kind]:.1%} of the limit"
        print(f"Kerf {label}: {rate:.1f} tokens/s ({low:.1f} to {high:.1f}), {share}", flush=True)
        return rate

    rates = {
        "decode": show(f"decode after {CONTEXT} tokens", "decode", short),
        "prefill": show(f"prefill of {PREFILL} tokens", "prefill", long),
    }
    show(f"decode after {PREFILL} tokens", "decode", long)
    show(f"decode after {CONTEXT} tokens, batch 32", "decode", batched)
    for kind, peer in zip(("prefill", "decode"), transformers_rates(), strict=True):
        met = "met" if rates[kind] / limits[kind] >= TARGETS[kind] else "MISSED"
        print(f"transformers {transformers.__version__} {kind}: {peer:.1f} tokens/s; Kerf is "
              f"{rates[kind] / peer:.2f}x that. Target of {TARGETS[kind]:.0%}: {met}")  # fmt: skip
    # The kernel changes between the batches of 48 and 64.
    for batch in (1, 8, 48, 64):
        narrow, wide = (kerf_rates(bench, own, CONTEXT, batch) for own in (int4_bundle, bundle))
        ratio = narrow["decode_tokens_per_s"] / wide["decode_tokens_per_s"]
        print(f"int4 decode at batch {batch}: {ratio:.2f}x bf16's", flush=True)
        rates.setdefault("int4", ratio)
    ratio = kerf_rates(bench, int4_bundle, PREFILL)["prefill_tokens_per_s"] / rates["prefill"]
    print(f"int4 prefill of {PREFILL} tokens: {ratio:.2f}x bf16's")
    if rates["int4"] < TARGETS["int4"]:
        sys.exit(f"int4 decode is under its target of {TARGETS['int4']}x bf16's")


if __name__ == "__main__":
    main(*sys.argv[1:])
