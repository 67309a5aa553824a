"""Ranks as processes: on two hosts, with different files, killed, stalled and interrupted."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import hosts
import pytest
import reference
from cases import OVERLAP, SEQUENCE, SHARD, Case
from conftest import BIN, call, edit_weights, mpirun

# The launcher then leaves the others alone, so only Kerf can end them.
LEAVES_SURVIVORS = ["--enable-recovery"]
# A step every few milliseconds, for much longer than any test waits.
ENDLESS = ["--prompt", "1", "--generate", "900", "--repeat", "1000000"]


@pytest.fixture
def two_hosts():
    try:
        with hosts.two_hosts() as made:
            yield made
    except hosts.Unavailable as error:
        pytest.skip(f"network namespaces cannot be made here: {error}")


def processes_of(bundle):
    """From each rank to its process."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            variables = (folder / "environ").read_bytes().split(b"\0")
            if os.fsencode(bundle) in (folder / "cmdline").read_bytes().split(b"\0"):
                for text in variables:
                    if text.startswith(b"OMPI_COMM_WORLD_RANK="):
                        found[int(text.partition(b"=")[2])] = int(folder.name)
    return found


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def wait_until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def running(launcher, bundle, ranks, tmp_path, *flags):
    """Yields the launcher, the ranks' processes and the file of messages, once steps run."""
    log, trace = tmp_path / "log", tmp_path / "started"
    script = (
        "import kerf, pathlib, sys\n"
        f"with kerf.load(sys.argv[1], threads=1, max_batch=3, {', '.join(flags)}) as engine:\n"
        "    if engine.rank == 0:\n"
        # An engine that ran out of work would rest, and resting has no timeout.
        "        long = dict(max_new_tokens=900, ignore_eos=True)\n"
        "        queue = [engine.submit([1], **long) for _ in range(9000)]\n"
        "        queue[0].wait(tokens=50)\n"
        f"        pathlib.Path('{trace}').touch()\n"
        "        queue[-1].wait()\n"
        "    engine.serve()\n"
    )
    command = [*map(str, launcher), sys.executable, "-c", script, bundle]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2] / "python")}
    with log.open("w") as file, subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stderr=file, env=environment
    ) as process:  # fmt: skip
        try:
            wait_until(lambda: trace.exists() or process.poll() is not None)
            assert len(processes_of(bundle)) == ranks, log.read_text()
            yield process, processes_of(bundle), log
        finally:
            for pid in processes_of(bundle).values():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            process.kill()


@pytest.mark.parametrize(
    "case",
    [Case(2, pp=2), Case(2, dp=2, compile_flags=(SHARD, SEQUENCE)),
     Case(2, cp=2, compile_flags=(OVERLAP,), longest_prompt=300)],
    ids=Case.name,
)  # fmt: skip
def test_a_bundle_runs_across_hosts(case, two_hosts, checkpoint, bundle):
    folder = checkpoint("llama-biased")
    command = [
        *two_hosts.mpirun(2),
        BIN / "kerf-run",
        bundle(folder, *case.compile_arguments("cpu")),
    ]
    reference.check_run(reference.load(folder), case, command)


def test_a_host_that_drops_off_the_network_is_named(two_hosts, checkpoint, bundle, tmp_path):
    compiled = bundle(checkpoint("mistral"), "--mesh", "pp=2")
    launcher = two_hosts.mpirun(1, "PYTHONPATH", "KERF_BIN")
    with running(launcher, compiled, 2, tmp_path) as (_, _, log):
        two_hosts.run(1, "ip link set dev wire down")
        wait_until(lambda: "KerfError: rank 1 is gone" in log.read_text())


@pytest.mark.parametrize(
    ("mesh", "target", "victim"),
    [("tp=3", "cpu", 1), ("pp=3", "cpu", 0), ("dp=3", "cpu", 2), ("pp=3", "cuda", 1)],
)
def test_every_survivor_names_a_killed_rank(mesh, target, victim, checkpoint, bundle, tmp_path):
    compiled = bundle(checkpoint("mistral"), "--mesh", mesh, "--target", target)
    with running([*mpirun(3), *LEAVES_SURVIVORS], compiled, 3, tmp_path) as (_, pids, log):
        os.kill(pids[victim], signal.SIGKILL)
        wait_until(lambda: not processes_of(compiled))
        assert log.read_text().count(f"rank {victim} is gone") == 2


@pytest.mark.parametrize(
    ("mesh", "target", "victim"),
    [("tp=3", "cpu", 2), ("pp=3", "cpu", 1), ("dp=3", "cpu", 0), ("tp=3", "cuda", 1)],
)
def test_a_stalled_rank_is_named(mesh, target, victim, checkpoint, bundle, tmp_path):
    compiled = bundle(checkpoint("mistral"), "--mesh", mesh, "--target", target)
    with running(mpirun(3), compiled, 3, tmp_path, "timeout_seconds=3") as (process, pids, log):
        os.kill(pids[victim], signal.SIGSTOP)
        assert process.wait(100) != 0
        assert f"timed out after 3 s waiting for rank {victim};" in log.read_text()


def test_an_idle_engine_has_no_timeout(checkpoint, bundle):
    script = (
        "import kerf, sys, time\n"
        "with kerf.load(sys.argv[1], timeout_seconds=1.5) as engine:\n"
        "    for _ in range(2 * (engine.rank == 0)):\n"
        "        time.sleep(2)\n"
        "        print(len(engine.generate_ids([[1]], max_new_tokens=2, ignore_eos=True)[0]))\n"
        "    if engine.rank:\n"
        "        engine.serve()\n"
    )
    compiled, package = bundle(checkpoint("mistral"), "--mesh", "pp=2"), BIN.parents[1] / "python"
    done = call(sys.executable, "-c", script, compiled, launcher=mpirun(2), PYTHONPATH=str(package))
    assert done.stdout == "2\n2\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "rank killed"])
def test_a_command_fails_and_leaves_no_process(number, checkpoint, bundle):
    compiled = bundle(checkpoint("mistral"), "--mesh", "tp=2,pp=2")
    command = [*map(str, mpirun(4)), BIN / "kerf-bench", compiled, *ENDLESS]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            # mpirun itself can deadlock if a rank dies inside MPI_Init, where it mostly sleeps.
            wait_until(lambda: len(processes_of(compiled)) == 4)
            wait_until(lambda: cpu_seconds(processes_of(compiled)[3]) > 0.5)
            os.kill(process.pid if number == signal.SIGINT else processes_of(compiled)[3], number)
            assert process.wait(100) != 0
        finally:
            process.kill()
    wait_until(lambda: not processes_of(compiled))


def run_unlike(first, second):
    """Two processes with different arguments. Returns their messages."""
    own = [[BIN / "kerf-run", *arguments, "--tokens", 1] for arguments in (first, second)]
    done = call(own[1][0], *own[1][1:], status=1, launcher=[*mpirun(1), *own[0], ":", "-n", 1])
    assert done.stdout == ""
    return done.stderr


def test_ranks_check_that_they_have_the_same(checkpoint, bundle, tmp_path):
    folder = checkpoint("mistral")
    other = shutil.copytree(bundle(folder, "--mesh", "pp=2"), tmp_path / "other")
    compiled, changed = bundle(folder, "--mesh", "tp=2"), shutil.copytree(folder, tmp_path / "copy")
    assert "rank 1 has another bundle" in run_unlike([compiled], [other])
    assert "rank 1 has other limits" in run_unlike([compiled], [compiled, "--max-batch", 3])
    first, second = [BIN / "kerf-run", compiled, "--tokens", 1], ["--weights", changed]
    both = call(*first, *second, launcher=[*mpirun(1), *first, ":", "-n", 1])
    assert both.stdout == call(*first).stdout
    edit_weights(changed, lambda tensors: tensors["lm_head.weight"][30, 7].add_(1))
    assert "rank 1 has other weights" in run_unlike([compiled], [compiled, "--weights", changed])


def test_a_rank_that_cannot_load_is_named(checkpoint, bundle, tmp_path):
    compiled = bundle(checkpoint("mistral"), "--mesh", "pp=2")
    assert "rank 1: the weights' folder" in run_unlike([compiled], [compiled, "--weights", "/no"])
    assert "rank 1: a KV cache for" in run_unlike([compiled], [compiled, "--kv-memory", "1K"])
    damaged = shutil.copytree(compiled, tmp_path / "damaged")
    (damaged / "rank-1.kerf").write_bytes(b"cut")
    assert f"rank 1: {damaged}/rank-1.kerf is damaged" in run_unlike([compiled], [damaged])
