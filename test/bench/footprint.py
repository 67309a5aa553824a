"""What a bundle takes to start and to hold, over what it may take."""

import json
import mmap
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

PEAK = """import os, subprocess, sys
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL, close_fds=False)
_, status, usage = os.wait4(child.pid, 0)
os.write(1, b"%d " % (usage.ru_maxrss * 1024))  # In one piece, since the ranks share the stream.
sys.exit(status != 0)"""


def run(*command):
    return subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE).stdout


def memory(tools, bundle, mpirun):
    """For each rank. It may take its weights and cache, a tenth more, and 100 MB."""
    peaks = run(*mpirun, sys.executable, "-c", PEAK, tools / "kerf-bench", bundle, "--repeat=1")
    ranks = json.loads((bundle / "plan.json").read_text())["ranks"]
    held = min(rank["weight_bytes"] + (128 + 32) * rank["kv_bytes_per_token"] for rank in ranks)
    return [int(peak) / (1.1 * held + 100e6) for peak in peaks.split()]


def packed(tools, bundle):
    """Of all ranks in one process, which may take the files' size, a tenth more, and 100 MB."""
    peak = run(sys.executable, "-c", PEAK, tools / "kerf-bench", bundle, "--repeat=1")
    return [int(peak) / (1.1 * sum(f.stat().st_size for f in bundle.glob("*.safetensors")) + 100e6)]


def read_seconds(file):
    """Into new huge pages, with two threads."""
    begin = time.monotonic()
    with mmap.mmap(-1, file.stat().st_size, flags=mmap.MAP_PRIVATE) as pages:
        pages.madvise(mmap.MADV_HUGEPAGE)
        middle = len(pages) // 2

        def read(first, end):
            with file.open("rb") as stream, memoryview(pages) as view:
                stream.seek(first)
                stream.readinto(view[first:end])

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(read, [0, middle], [middle, len(pages)]))
        return time.monotonic() - begin


def start(tools, bundle, model):
    """From starting kerf-run to its exit. It may take 1.5 times as long as reading, and 0.2 s."""
    ratios = []
    for _ in range(5):
        allowed = 1.5 * read_seconds(model / "model.safetensors") + 0.2
        begin = time.monotonic()
        run(tools / "kerf-run", bundle, "--tokens=1", "--generate=1")
        ratios.append((time.monotonic() - begin) / allowed)
    return ratios
