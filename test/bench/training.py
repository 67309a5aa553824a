"""A step of training on two ranks, beside PyTorch's own tensor parallelism and FSDP2.

usage: training.py BIN [time] [memory] [start]
"""

import ctypes
import gc
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from checkpoints import write_checkpoint
from figures import spread
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, parallel
from workloads import TINYLLAMA

import kerf

MODEL = dict(vocab_size=16000, hidden_size=768, intermediate_size=2048, num_hidden_layers=4,
             num_attention_heads=12, num_key_value_heads=4, use_cache=False)  # fmt: skip
ROWS, LENGTH, PAIRS = 2, 256, 11
OPTIONS = {"tp": dict(mesh={"tp": 2}), "dp": dict(mesh={"dp": 2}, zero=3)}
PEERS = {"tp": "DTensor's plan at tp=2", "dp": "FSDP2 at dp=2"}


def build():
    torch.manual_seed(0)
    ids = torch.randint(MODEL["vocab_size"], (ROWS, LENGTH))
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**MODEL)).train(), ids


def with_kerf(axis):
    module, ids = build()
    model = kerf.parallelize(module, {"input_ids": ids, "labels": ids}, **OPTIONS[axis])
    return model, lambda: model.forward_backward(input_ids=ids, labels=ids)


def with_peer(axis):
    (module, ids), mesh = build(), init_device_mesh("cpu", (2,))
    if axis == "dp":
        for part in (*module.model.layers, module):
            fully_shard(part, mesh=mesh)
        own = ids.chunk(2)[dist.get_rank()]
        return module, lambda: module(input_ids=own, labels=own).loss.backward()
    plan = {}
    for block, columns, row in (("self_attn", "q k v", "o"), ("mlp", "gate up", "down")):
        for name in (*columns.split(), row):
            style = parallel.RowwiseParallel if name == row else parallel.ColwiseParallel
            plan[f"model.layers.*.{block}.{name}_proj"] = style()
    plan["model.embed_tokens"] = parallel.RowwiseParallel(input_layouts=Replicate())
    plan["lm_head"] = parallel.ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
    parallel.parallelize_module(module, mesh, plan)
    labels = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100).flatten()

    def run():
        with parallel.loss_parallel():
            torch.nn.functional.cross_entropy(
                module(input_ids=ids).logits.flatten(0, 1), labels
            ).backward()

    return module, run


def stepper(model, forward_backward):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step():
        dist.barrier()
        start = time.perf_counter()
        forward_backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()
        return time.perf_counter() - start

    return step


def time_steps(axis):
    steps = [stepper(*make(axis)) for make in (with_kerf, with_peer)]
    return [[step() for step in steps] for _ in range(1 + PAIRS)][1:]


def peak_memory(axis, who):
    """Of the steps, once the whole module has been freed."""
    step = stepper(*(with_kerf if who == "kerf" else with_peer)(axis))
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    for _ in range(3):
        step()
    peak = torch.tensor(int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return int(peak) * 1024


def time_start(folder):
    with torch.device("meta"):
        module = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(folder)
        )
    ids, start = torch.zeros(ROWS, LENGTH, dtype=torch.int64), time.perf_counter()
    kerf.parallelize(
        module.train(), {"input_ids": ids, "labels": ids}, mesh={"tp": 2}, weights=folder
    )
    return time.perf_counter() - start


def on_two_ranks(function, *arguments):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = [*launcher, __file__, function.__name__, *arguments]
    return json.loads(subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}))


def main(tools, *parts):
    os.environ["KERF_BIN"] = tools
    for axis, peer in PEERS.items():
        if "time" in parts or not parts:
            pairs = on_two_ranks(time_steps, axis)
            ratios, own = [mine / theirs for mine, theirs in pairs], [mine for mine, _ in pairs]
            print(f"a step's time, over {peer}: {spread(ratios, '.2f')}, at {spread(own, '.2f')} s")
        if "memory" in parts or not parts:
            mine, theirs = (on_two_ranks(peak_memory, axis, who) for who in ("kerf", "peer"))
            print(f"a rank's peak memory, over {peer}: {mine / theirs:.2f}, at {mine / 1e6:.0f} MB")
    if "start" in parts or not parts:
        with tempfile.TemporaryDirectory() as scratch:
            write_checkpoint(TINYLLAMA, folder := Path(scratch, "model"))
            print(f"parallelize of TinyLlama 1.1B: {on_two_ranks(time_start, folder):.1f} s")


if __name__ == "__main__" and "RANK" in os.environ:
    dist.init_process_group("gloo")
    result = globals()[sys.argv[1]](*sys.argv[2:])
    if dist.get_rank() == 0:
        print(json.dumps(result))
    dist.destroy_process_group()
elif __name__ == "__main__":
    main(*sys.argv[1:])
