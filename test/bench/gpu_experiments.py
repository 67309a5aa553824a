"""Llama 3.1 8B on one GPU: the default, each of the CUDA back end's experiments, and all of them.

usage: gpu_experiments.py KERF_BENCH BUNDLE EXPERIMENT...
"""

import os
import sys

import torch
from gpu import CONTEXT, PREFILL, card_limits, kerf_rates
from workloads import LLAMA_8B, decode_bytes, prefill_flops


def main(bench, bundle, *names):
    bandwidth, flops = card_limits()
    torch.cuda.empty_cache()
    print("| Experiments | Decode, of the limit | ms a cached token | Prefill, of the limit |")
    print("| --- | --- | --- | --- |\n| target | 88% | 4.5e-05 on an H100 | 85% |")
    for setting in ("", *names, ",".join(names)):
        os.environ["KERF_CUDA_EXPERIMENTS"] = setting
        short, long = (kerf_rates(bench, bundle, prompt) for prompt in (CONTEXT, PREFILL))
        step, later = (1 / run["decode_tokens_per_s"] for run in (short, long))
        decode = decode_bytes(LLAMA_8B) / step / bandwidth
        cached = 1e3 * (later - step) / (PREFILL - CONTEXT)
        prefill = long["prefill_tokens_per_s"] * prefill_flops(LLAMA_8B) / flops
        print(f"| {setting or 'none'} | {decode:.1%} | {cached:.1e} | {prefill:.1%} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
