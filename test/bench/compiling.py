"""The time and memory that kerf-compile takes.

usage: compiling.py BIN
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from figures import spread
from workloads import LLAMA_70B, LLAMA_405B

ROUNDS = 5


def main(tools, scratch):
    def measure(config, *flags):
        """Seconds, and the peak memory in bytes of the largest process."""
        exports = "--frontend=export" in flags
        (scratch / "config.json").write_text(json.dumps(config))
        tool = [sys.executable, "-m", "kerf", "compile"] if exports else [tools / "kerf-compile"]
        command = [*map(str, [*tool, scratch / "config.json", *flags])]
        start = time.monotonic()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit("kerf-compile failed")
        return time.monotonic() - start, usage.ru_maxrss * 1024

    os.environ["KERF_BIN"] = str(tools)
    bundle, search = ["--mesh=tp=16", "-o", scratch / "bundle"], ["--hardware=h100", "--devices"]
    for name, job in {
        "405B at tp=16, verified": [LLAMA_405B, "--mesh=tp=16"],
        "and with a bundle": [LLAMA_405B, *bundle],
        "and through the export": [LLAMA_405B, *bundle, "--frontend=export"],
        "70B on 8 devices": [LLAMA_70B, *search, 8],
        "405B on 1,024": [LLAMA_405B, *search, 1024],
        "and for throughput": [LLAMA_405B, *search, 1024, "--objective=throughput"],
    }.items():
        seconds, memory = zip(*[measure(*job) for _ in range(ROUNDS)], strict=True)
        print(f"{name}: {spread(seconds, '.2f')} s, {max(memory) / 1e6:.0f} MB", flush=True)
    deep = LLAMA_405B | {"num_hidden_layers": 1260}
    ratios = [measure(deep, *bundle)[0] / measure(LLAMA_405B, *bundle)[0] for _ in range(3)]
    print(f"ten times the layers: {spread(ratios, '.1f')} times as long")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
