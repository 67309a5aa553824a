"""The Python engine behind a server. test/soak does the same to the C API, at length."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy
import pytest
import torch
from conftest import download, edit_json, mpirun
from spelling import save_model, spell

import kerf

ROOT = Path(__file__).parents[2]
# It outlasts every test that cancels it.
ENDLESS = {"max_new_tokens": 1_000_000, "ignore_eos": True}


def run_python(text, launcher=()):
    done = subprocess.run(
        [*map(str, launcher), sys.executable, "-c", text], capture_output=True, text=True,
        timeout=200, stdin=subprocess.DEVNULL, env=os.environ | {"PYTHONPATH": f"{ROOT}/python"},
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(params=["cpu", "cuda"])
def engine(request, checkpoint):
    with kerf.load(checkpoint("qwen2"), mesh={"tp": 3}, target=request.param) as engine:
        yield engine


@pytest.fixture
def long_engine(checkpoint, tmp_path):
    folder = checkpoint("mistral")
    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    edit_json(tmp_path / "config.json", max_position_embeddings=1_100_000)
    with kerf.load(tmp_path, target="cpu", max_requests=2, max_batch=2) as engine:
        yield engine


def test_threads_get_what_each_request_gives_alone(engine):
    def ask(index):
        options = {"temperature": 0.8 * (index % 2), "seed": index, "max_new_tokens": 3 + index % 5}
        return list(engine.submit(range(1, 2 + 3 * index), ignore_eos=True, **options))

    alone = [ask(index) for index in range(12)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(12))) == alone


def test_a_request_ends_with_a_reason(engine):
    free = engine.submit([4, 5], max_new_tokens=6, ignore_eos=True).wait()
    assert (len(free.tokens), free.reason) == (6, "length")
    stop = free.tokens[3]
    timed = engine.submit([4, 5], max_new_tokens=2, ignore_eos=True)
    timed.wait()
    assert 0 < timed.timing().first_token < timed.timing().last_token
    stopped = engine.submit([4, 5], stop_tokens=[stop], ignore_eos=True).wait()
    assert stopped == (free.tokens[: free.tokens.index(stop) + 1], "stop")


def test_arrays_and_tensors_are_prompts(engine):
    prompts = [[4, 5, 6], [7, 8, 9]]
    want = engine.generate_ids(prompts, max_new_tokens=3)
    for given in (numpy.array(prompts), torch.tensor(prompts)):
        assert engine.generate_ids(given, max_new_tokens=3) == want
        assert engine.submit(given[1], max_new_tokens=3).wait().tokens == want[1]
    with pytest.raises(TypeError):
        engine.submit(numpy.array([1.5]))


def test_a_full_queue_says_so_until_a_request_is_cancelled(long_engine):
    first, second = (long_engine.submit([token], **ENDLESS) for token in (1, 2))
    assert first.wait(tokens=2).reason is None and first.poll().tokens
    with pytest.raises(kerf.QueueFull):
        long_engine.submit([3])
    first.cancel()
    with pytest.raises(kerf.KerfError, match="3 requests came at once") as never:
        long_engine.generate_ids([[1], [2], [3]])
    assert never.value.code == "invalid_argument"
    assert first.wait().reason == "cancelled"
    assert long_engine.submit([3], max_new_tokens=1).wait().tokens
    long_engine.close()
    assert second.poll().reason == "cancelled"


def test_waiting_lets_other_threads_run(long_engine):
    request = long_engine.submit([1], **ENDLESS)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(request.wait)
        request.wait(tokens=50)
        request.cancel()
        assert waiting.result().reason == "cancelled"


def test_a_request_that_can_never_fit_leaves_the_others(checkpoint):
    with kerf.load(checkpoint("llama-tied"), target="cpu", kv_memory=40_000) as engine:
        running = engine.submit([1, 2], max_new_tokens=20, ignore_eos=True)
        with pytest.raises(kerf.KerfError, match="context length.*kv-memory") as refusal:
            engine.submit([1] * 500)
        assert refusal.value.code == "invalid_argument"
        assert len(running.wait().tokens) == 20


def test_none_is_the_default(long_engine):
    unset = dict.fromkeys(["seed", "top_p", "stop_tokens", "temperature"])
    ask = partial(long_engine.generate_ids, [[1]], max_new_tokens=3)
    assert ask(**unset) == ask()


def test_the_tokenizer_is_that_at_load(tmp_path):
    folder = save_model(tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ '' + messages[0].content }}")
    with kerf.load(folder, target="cpu") as engine:
        shutil.rmtree(folder)
        assert engine.tokenizer.encode("b") == spell("b")
        with pytest.raises(kerf.KerfError, match="chat template failed on these messages"):
            engine.submit([{"role": "user", "content": ["b"]}])


def test_a_forked_child_is_refused(checkpoint):
    text = f"""
import os, kerf
with kerf.load("{checkpoint("qwen2")}", target="cpu") as engine:
    if os.fork():
        os.wait()
        print(len(engine.submit([1], max_new_tokens=2, ignore_eos=True).wait().tokens))
    else:
        try:
            engine.submit([1])
        except kerf.KerfError as error:
            print(error)
"""
    assert run_python(text).endswith("create it after the fork\n2\n")


def test_an_error_carries_the_diagnostics(checkpoint):
    with pytest.raises(kerf.KerfError) as refusal:
        kerf.load(checkpoint("qwen2"), mesh={"pp": 2}, stages=[5, 5], expert_parallel=True)
    assert [each.severity for each in refusal.value.diagnostics] == ["remark", "error"]
    assert refusal.value.diagnostics[1].message in str(refusal.value)


def test_the_host_passes_its_own_communicator(checkpoint):
    """Four processes make two engines, and go on with MPI afterwards."""
    folder = checkpoint("qwen2")
    text = f"""
from mpi4py import MPI
import kerf
world, tokens = MPI.COMM_WORLD, None
pair = world.Split(world.rank % 2)
with kerf.load("{folder}", mesh={{"tp": 2}}, target="cpu", communicator=pair) as engine:
    if engine.rank == 0:
        [tokens] = engine.generate_ids([[4 + world.rank]], max_new_tokens=5)
    else:
        engine.serve()
if everyone := world.gather(tokens):
    print(everyone)
"""
    with kerf.load(folder, target="cpu") as engine:
        want = engine.generate_ids([[4], [5]], max_new_tokens=5)
    assert run_python(text, mpirun(4)) == f"{[*want, None, None]}\n"


def test_the_documented_example():
    download("HuggingFaceTB/SmolLM2-135M-Instruct")
    [text] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.DOTALL)
    output = run_python(text)
    assert "Paris" in output and output.endswith("cancelled\n")
