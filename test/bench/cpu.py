"""Kerf at tp=2 on two cores, beside the machine's limits and its peers.

usage: cpu.py BIN [limits] [sharding] [reproducible] [llama] [transformers] [footprint]

A shared machine's speed drifts, so each ratio is of runs that follow each other.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import mean

import footprint
from checkpoints import write_checkpoint, write_gguf
from figures import spread
from workloads import EXPERTS, SMOLLM2, TINYLLAMA, cache_bytes, decode_bytes, prefill_flops

ROUNDS, SLOW_ROUNDS = 9, 4
MODELS = {"SmolLM2 135M": SMOLLM2, "TinyLlama 1.1B": TINYLLAMA}
PARTS = ["limits", "sharding", "reproducible", "llama", "transformers", "footprint"]
CONTESTANT = [sys.executable, Path(__file__).with_name("contestants.py")]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python",
            "--master-addr=127.0.0.1"]  # fmt: skip


class Failure(Exception):
    def __init__(self, command, message):
        super().__init__(message)
        self.command = command


@contextmanager
def started(*command):
    """A function that sends the process a workload and returns its answer."""
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([*map(str, command)], stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                         stderr=log, text=True, bufsize=1) as process,
    ):  # fmt: skip

        def read():
            if line := process.stdout.readline():
                return json.loads(line)
            log.seek(0)
            text = log.read()
            raise Failure(command, next(iter(re.findall(r"\w+Error: .*", text)), text[-500:]))

        def run(prompt=128, generate=32, batch=1):
            print(json.dumps([prompt, generate, batch]), file=process.stdin)
            return read()

        if version := read().get("version"):
            print(f"  {version}", flush=True)
        run(generate=2)
        yield run


def report(name, ratios, form=".2f"):
    print(f"  {name}: {spread(ratios, form)}", flush=True)


class Contest:
    def __init__(self, tools, config, scratch):
        self.tools, self.config, self.scratch = tools, config, scratch
        self.model = scratch / "model"
        write_checkpoint(config, self.model)
        for ranks in (1, 2):
            command = [tools / "kerf-compile", self.model, "--mesh", f"tp={ranks}", "-o"]
            subprocess.run([*command, scratch / f"tp{ranks}"], check=True, capture_output=True)

    def kerf(self, ranks=2, mpi=False):
        return started(*MPIRUN * mpi, *CONTESTANT, "kerf", self.scratch / f"tp{ranks}", 2 - mpi)

    def limits(self):
        with (
            started(self.tools / "kerf-cpu-limits", 2) as probe,
            self.kerf() as kerf,
        ):

            def between_probes(**work):
                before, (prefill, decode), after = probe(), kerf(**work), probe()
                return prefill, decode, *(mean([before[key], after[key]]) for key in before)

            prefill, decode, bandwidth, peak = zip(
                *[between_probes() for _ in range(ROUNDS)], strict=True
            )
            report("read bandwidth, GB/s", [rate / 1e9 for rate in bandwidth], ".0f")
            report("peak, GFLOP/s", [rate / 1e9 for rate in peak], ".0f")
            for name, rates, work, most in [
                ("decode", decode, decode_bytes(self.config), bandwidth),
                ("prefill", prefill, prefill_flops(self.config), peak),
            ]:
                report(f"{name}, tokens/s", rates, ".1f")
                report(
                    f"{name}, of its limit",
                    [a * work / b for a, b in zip(rates, most, strict=True)],
                    ".0%",
                )
            if "num_local_experts" in self.config:
                return
            # A weight of two bytes takes two operations.
            weights, rounds = (
                decode_bytes(self.config),
                [between_probes(batch=16) for _ in range(SLOW_ROUNDS)],
            )
            for name, cache in [("", 0), (" with the cache", 16 * 144 * cache_bytes(self.config))]:
                shares = [
                    rate / min(16 * bandwidth / (weights + cache), peak / weights)
                    for _, rate, bandwidth, peak in rounds
                ]
                report(f"decode at batch 16, of the lower limit{name}", shares, ".0%")
            if self.config["max_position_embeddings"] > 4096:
                work = decode_bytes(self.config) + 4096 * cache_bytes(self.config)
                # The prefill is too long for a probe before it to say much.
                rounds = [(kerf()[0], *kerf(4080), probe()["bytes_per_s"]) for _ in range(5)]
                report(
                    "prefill of 4,096 tokens, over that of 128", [b / a for a, b, _, _ in rounds]
                )
                shares = [rate * work / most for _, _, rate, most in rounds]
                report("decode at 4,096 tokens, of the bandwidth", shares, ".0%")

    @staticmethod
    def compare(name, own, other, rounds):
        pairs = [(own(), other()) if turn % 2 else (other(), own())[::-1] for turn in range(rounds)]
        for index, phase in enumerate(["prefill", "decode"]):
            report(f"{phase}, {name}", [mine[index] / theirs[index] for mine, theirs in pairs])

    def sharding(self):
        if self.config["num_key_value_heads"] % 2:
            return  # One rank would have more to do than the other.
        for mpi in (False, True):
            with self.kerf(mpi=mpi) as split, self.kerf(ranks=1) as whole:
                name = f"tp=2 {'under MPI' if mpi else 'with threads'} over one rank"
                self.compare(
                    name, partial(split, generate=8), partial(whole, generate=8), 3 * ROUNDS
                )

    def reproducible(self):
        bundle = self.scratch / "reproducible"
        command = [self.tools / "kerf-compile", self.model, "--mesh=tp=2", "--reproducible"]
        subprocess.run([*command, "-o", bundle], check=True, capture_output=True)
        with started(*CONTESTANT, "kerf", bundle, 2) as fixed, self.kerf() as usual:
            self.compare(
                "reproducible over the default",
                partial(fixed, generate=12),
                partial(usual, generate=12),
                2 * ROUNDS,
            )

    def llama(self):
        works = {"": {}}
        if "num_local_experts" not in self.config:
            works[" at batch 16"] = dict(batch=16, generate=16)
        if self.config["max_position_embeddings"] > 4096:
            works[" at 4,096 tokens"] = dict(prompt=4080)
        for dtype in ("bf16", "f16"):
            write_gguf(self.model, dtype, self.scratch / "gguf")
            with (
                self.kerf() as kerf,
                started(*CONTESTANT, "llama", self.scratch / "gguf", 2) as peer,
            ):
                for name, work in works.items():
                    self.compare(
                        f"over llama.cpp in {dtype}{name}",
                        partial(kerf, **work),
                        partial(peer, **work),
                        2 if work else SLOW_ROUNDS,
                    )

    def transformers(self):
        peers = {}
        for dtype in ("bfloat16", "float32"):
            command = [*CONTESTANT, "transformers", self.model, dtype]
            peers[f"transformers in {dtype}"] = [*command, 2]
            peers[f"transformers in {dtype}, tp=2"] = [*TORCHRUN, *command, 1]
        with self.kerf() as kerf:
            for name, command in peers.items():
                try:
                    with started(*command) as peer:
                        self.compare(f"over {name}", kerf, peer, SLOW_ROUNDS)
                except Failure as failure:
                    # transformers cannot split every model.
                    if failure.command[: len(TORCHRUN)] != tuple(TORCHRUN):
                        raise
                    print(f"  {name} fails: {failure}", flush=True)

    def footprint(self):
        bundle = self.scratch / "tp2"
        report(
            "memory of an MPI rank, over its allowance",
            footprint.memory(self.tools, bundle, MPIRUN),
        )
        report(
            "time to the first token, over its allowance",
            footprint.start(self.tools, bundle, self.model),
        )


def main(tools, parts):
    os.environ |= {"KERF_BIN": str(tools), "GLOO_SOCKET_IFNAME": "lo"}
    runs = [(name, config, parts) for name, config in MODELS.items()]
    if own := [part for part in parts if part in ("limits", "llama")]:
        runs.append(("64 experts, 4 layers", EXPERTS, own))
    for name, config, chosen in runs:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            contest = Contest(tools, config, Path(scratch))
            for part in chosen:
                getattr(contest, part)()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or PARTS)
