"""What each mesh axis saves or gains, with a process for each rank.

usage: mesh.py BIN [memory] [stages] [overlap]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from figures import spread
from footprint import PEAK
from workloads import SMOLLM2, TINYLLAMA

sys.path.append(str(Path(__file__).resolve().parents[1] / "e2e"))
import hosts  # noqa: E402

ROUNDS = 3
# Its weights are nothing beside its cache.
WIDE_CACHE = SMOLLM2 | dict(
    vocab_size=64, hidden_size=32, intermediate_size=32, head_dim=128, num_attention_heads=8,
    num_key_value_heads=8, max_position_embeddings=4096,
)  # fmt: skip


class Bench:
    def __init__(self, tools, scratch):
        self.tools, self.scratch = tools, scratch

    def compile(self, config, options):
        (self.scratch / "config.json").write_text(json.dumps(config))
        bundle = Path(tempfile.mkdtemp(dir=self.scratch))
        self.run([self.tools / "kerf-compile", self.scratch / "config.json", "-o", bundle,
                  "--mesh", *options.split()])  # fmt: skip
        return bundle

    @staticmethod
    def run(command):
        return subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE).stdout

    @staticmethod
    def mpirun(bundle):
        ranks = len(json.loads((bundle / "plan.json").read_text())["ranks"])
        return ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", ranks]

    def command(self, bundle, **work):
        flags = [f"--{name}={value}" for name, value in work.items()]
        return [self.tools / "kerf-bench", bundle, "--random-weights", "--threads=1", "--json",
                "--repeat=1", *flags]  # fmt: skip

    def peak(self, config, options, **work):
        """The most memory that any rank had."""
        bundle = self.compile(config, options)
        command = [*self.mpirun(bundle), sys.executable, "-c", PEAK, *self.command(bundle, **work)]
        return max(map(int, self.run(command).split()))

    def memory(self):
        print("The highest peak memory of a rank, less that with next to no weights or tokens")
        small, long = dict(prompt=1, generate=1), dict(prompt=4000, generate=1)
        for name, config, work, meshes in [
            ("TinyLlama 1.1B", TINYLLAMA, small, ["tp=2", "pp=2", "dp=2 --shard-weights"]),
            ("a cache of 4,000 tokens", WIDE_CACHE, long, ["cp=2"]),
        ]:
            used = {
                mesh: self.peak(config, mesh, **work) - self.peak(WIDE_CACHE, mesh, **small)
                for mesh in ["tp=1", *meshes]
            }
            for mesh, size in used.items():
                print(f"  {name}, {mesh}: {size / 1e6:.0f} MB, {size / used['tp=1']:.0%}")

    def compare(self, commands, keys):
        """Runs the commands in turns, and prints the second's rates over the first's."""
        rounds = [[json.loads(self.run(command)) for command in commands] for _ in range(ROUNDS)]
        for key in keys:
            first, second = ([pair[side][key] for pair in rounds] for side in (0, 1))
            ratios = [b / a for a, b in zip(first, second, strict=True)]
            print(f"  {key}: {spread(first, '.1f')} and {spread(second, '.1f')}, "
                  f"ratio {spread(ratios, '.2f')}")  # fmt: skip

    def stages(self):
        print("TinyLlama 1.1B, 32 requests of 16 + 8 tokens: one core, and pp=2 on a core each")
        bundles = [self.compile(TINYLLAMA, mesh) for mesh in ("tp=1", "pp=2")]
        work = dict(batch=32, prompt=16, generate=8)
        self.compare(
            [[*self.mpirun(bundle), *self.command(bundle, **work)] for bundle in bundles],
            ["tokens_per_s"],
        )

    def overlap(self):
        bundles = [self.compile(SMOLLM2, options) for options in ("tp=2", "tp=2 --overlap")]
        with hosts.two_hosts() as pair:
            pair.limit("1gbit")
            print("SmolLM2 135M at tp=2 over 1 Gbit/s, 512 tokens: without and with --overlap")
            self.compare(
                [[*pair.mpirun(1), *self.command(bundle, prompt=512)] for bundle in bundles],
                ["prefill_tokens_per_s", "decode_tokens_per_s"],
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(sys.argv[1]).resolve(), Path(folder))
        for part in sys.argv[2:] or ["memory", "stages", "overlap"]:
            try:
                getattr(bench, part)()
            except hosts.Unavailable as error:
                print(f"{part}: skipped, since network namespaces cannot be made: {error}")
