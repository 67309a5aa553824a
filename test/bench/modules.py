"""BERT-base through kerf.shard at tp=2, beside eager PyTorch on the same two cores.

usage: modules.py BIN

A shared machine's speed drifts, so each ratio is of runs that follow each other.
"""

import os
import sys
import time

import torch
import transformers
from figures import spread

import kerf

SHAPES, PAIRS, CALLS = [(1, 128), (8, 128)], 11, 2


def seconds(module, ids):
    time.sleep(0.25)  # The other's threads spin for a while after their work.
    module(ids)
    start = time.perf_counter()
    for _ in range(CALLS):
        module(ids)
    return time.perf_counter() - start


@torch.no_grad()
def main():
    torch.set_num_threads(2)
    config = transformers.BertConfig(use_cache=False, return_dict=False)
    for dtype in (torch.float32, torch.bfloat16):
        module = transformers.BertModel(config).to(dtype).eval()
        for shape in SHAPES:
            ids = torch.randint(config.vocab_size, shape)
            sharded = kerf.shard(module, (ids,), mesh={"tp": 2}, target="cpu", threads=2)
            ratios = [seconds(module, ids) / seconds(sharded, ids) for _ in range(PAIRS)]
            sharded.close()
            print(f"{dtype}, {shape[0]} x {shape[1]} tokens: {spread(ratios, '.2f')}", flush=True)


if __name__ == "__main__":
    os.environ["KERF_BIN"] = sys.argv[1]
    main()
