"""Runs a function on the ranks of a job, which fork from a process that has done the imports."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["jobs_preload"])
HERE = Path(__file__).parent


def _run(folder, rank, count, function, arguments):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=count)
    try:
        outcome = True, function(*arguments)
    except BaseException:
        outcome = False, traceback.format_exc()
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))


def on_ranks(count, function, *arguments, seconds=240):
    """Each rank's result."""
    paths = [str(HERE), str(HERE.parents[1] / "python"), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = ":".join(dict.fromkeys(filter(None, ":".join(paths).split(":"))))
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            CONTEXT.Process(target=_run, args=(folder, rank, count, function, arguments))
            for rank in range(count)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(seconds)
            seconds = 1 if rank.is_alive() else seconds
        for rank in ranks:
            rank.kill()
        files = [Path(folder, str(rank)) for rank in range(count)]
        outcomes = [
            pickle.loads(file.read_bytes()) if file.exists() else (False, "it did not end")
            for file in files
        ]
    failures = [f"rank {rank}: {text}" for rank, (held, text) in enumerate(outcomes) if not held]
    assert not failures, min(
        failures, key=lambda text: ("did not end" in text, "Connection" in text)
    )
    return [result for _, result in outcomes]
