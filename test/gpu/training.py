"""Trains tiny models on a GPU against one process in float64, with programs that were compiled
beforehand: the machine has no LLVM.

usage, under torchrun: training.py CASE PROGRAMS CHECKPOINT cuda|cpu
"""

import json
import math
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "e2e"))

import reference  # noqa: E402
import torch  # noqa: E402
from cases import EXPORTED, MODELS  # noqa: E402

CASES = {
    "alone": ("llama-tied", dict(mesh={"tp": 1}, activation_checkpointing=True)),
    "bf16": ("llama-tied", dict(mesh={"tp": 1}, dtype="bf16")),
    "tp": ("llama-tied", dict(mesh={"tp": 2}, sequence_parallel=True)),
    "pp": ("gpt2", dict(mesh={"pp": 2}, microbatches=3)),
    "cp": ("qwen2", dict(mesh={"cp": 2})),
    "zero": ("llama-tied", dict(mesh={"dp": 2}, zero=3)),
    "experts": ("mixtral", dict(mesh={"tp": 2}, expert_parallel=True)),
}
DEFAULTS = dict(zero=0, microbatches=1, dtype=None, sequence_parallel=False, expert_parallel=False,
                activation_checkpointing=False, local_batch=False)  # fmt: skip


def command(case, programs, checkpoint, device):
    ranks = math.prod(CASES[case][1]["mesh"].values())
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    return [*launcher, f"--nproc-per-node={ranks}", __file__, case, programs, checkpoint, device]


def start(folder, options, device, compiler):
    from training_checks import tokens, without_dropout

    from kerf.training.module import ParallelModule
    from kerf.training.options import read_options

    module = without_dropout(reference.load(folder).float())
    read = partial(read_options, **DEFAULTS | options)
    return module, ParallelModule(module, tokens(5, 33), read, None, device, compiler)


def save_programs(folder, cases):
    from kerf.training import compiling
    from kerf.training.ranks import AXES

    def save(case, job, batch, rows, switches):
        alone, mesh = compiling.compile_for(job, batch, rows, switches), CASES[case][1]["mesh"]
        own, sizes = alone.translated, dict.fromkeys(AXES, 1) | mesh
        assert not own.calls, "PyTorch's own ops cannot be saved"
        ranks = [
            compiling.export_rank(own.text, sizes, switches, rank)
            for rank in range(math.prod(mesh.values()) // sizes["dp"])
        ]
        (folder / f"{case}.json").write_text(json.dumps([own.loss, own.wiring, ranks]))
        return alone

    folder.mkdir()
    for case in cases:
        model, options = CASES[case]
        with tempfile.TemporaryDirectory() as scratch:
            reference.save_checkpoint((MODELS | EXPORTED)[model], scratch)
            start(scratch, options | {"mesh": None}, "cpu", partial(save, case))


def main(case, programs, checkpoint, device):
    from training_checks import BOUND, assert_step_agrees, tokens

    from kerf.training.compiling import Compiled
    from kerf.training.losses import CrossEntropy
    from kerf.training.token_batches import TokenBatches, Wiring

    loss, wiring, ranks = json.loads(Path(programs, f"{case}.json").read_text())
    rank, options = int(os.environ["RANK"]), CASES[case][1]
    if device == "cuda":
        device = f"cuda:{rank % torch.cuda.device_count()}"
        if int(os.environ["WORLD_SIZE"]) > torch.cuda.device_count():
            # NCCL refuses two ranks on one GPU of one host.
            os.environ.update(
                NCCL_HOSTID=f"kerf-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
            )

    def load(job, *_):
        return Compiled(
            TokenBatches(job, "", [], CrossEntropy(*loss), Wiring(*wiring)),
            ranks[rank % len(ranks)],
        )

    module, model = start(checkpoint, options, device, load)
    assert_step_agrees(
        model, module.double(), tokens(5, 33), bound=0.08 if "dtype" in options else BOUND
    )
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.003), []
    for _ in range(10):
        optimizer.step()
        optimizer.zero_grad()
        losses.append(model.forward_backward(**tokens(5, 33)).item())
    assert losses[-1] < losses[0] / 2, losses


if __name__ == "__main__":
    main(*sys.argv[1:])
