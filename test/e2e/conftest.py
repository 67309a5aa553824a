import json
import os
import random
import subprocess
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest
import reference
from cases import EXPORTED, MODELS
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

import kerf
from kerf import hub

BIN = Path(os.environ.setdefault("KERF_BIN", str(Path(__file__).parents[2] / "build/bin")))
os.environ["KERF_CUDA_BACKEND"] = str(BIN.parent / "lib/libkerf_cuda_emulated.so")


def pytest_addoption(parser):
    parser.addoption("--sample", type=float, default=0.2, help="the share of sampled cases to run")
    parser.addoption("--seed", default="0", help="chooses the sample")


def pytest_collection_modifyitems(config, items):
    """Beside the share, the sample has a case for every value of every parameter. Of a costly
    test, it has only the marker's `count`. A run that names its cases or selects them with -k takes
    them all."""
    if config.option.keyword or any("::" in word for word in config.args):
        return
    tests, left_out = defaultdict(list), set()
    for item in items:
        if item.get_closest_marker("sampled"):
            tests[item.function].append(item)
    for function, cases in tests.items():
        random.Random(config.option.seed + function.__name__).shuffle(cases)
        seen, count = set(), cases[0].get_closest_marker("sampled").kwargs.get("count")
        if count is not None:
            left_out.update(cases[count:] if config.option.sample < 1 else ())
            continue
        for index, item in enumerate(cases):
            values = set(map(repr, item.callspec.params.items()))
            if index >= config.option.sample * len(cases) and values <= seen:
                left_out.add(item)
            seen |= values
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def mpirun(ranks):
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", ranks]


def call(tool, *arguments, status=0, launcher=(), **environment):
    done = subprocess.run(
        [*map(str, [*launcher, BIN / tool, *arguments])], capture_output=True, text=True,
        timeout=200, stdin=subprocess.DEVNULL, env=os.environ | environment,
    )  # fmt: skip
    assert done.returncode == status, done.stderr
    return done


def refusal(tool, *arguments, status=1, **options):
    """The message of a command that must fail and print no result."""
    done = call(tool, *arguments, status=status, **options)
    assert done.stdout == ""
    return done.stderr


def plan_of(model, tmp_path, *flags):
    call("kerf-compile", model, *flags, "--plan-json", tmp_path / "plan.json")
    return json.loads((tmp_path / "plan.json").read_text())


def edit_weights(folder, change):
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors)
    save_file(tensors, file)


def edit_json(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


@cache
def download(name):
    """Skips only if the hub's own client cannot get the weights either."""
    try:
        return hub.resolve(name, with_weights=True)
    except kerf.KerfError:
        try:
            hf_hub_download(name, "model.safetensors")
        except Exception as error:
            pytest.skip(f"the hub does not give {name}: {error}")
        raise


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """From a name in cases.py to its folder."""

    @cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        reference.save_checkpoint((MODELS | EXPORTED)[name], folder)
        return folder

    return save


@pytest.fixture
def bundle(tmp_path):
    def compile_model(model, *flags):
        call("kerf-compile", model, *flags, "-o", tmp_path / "bundle")
        return tmp_path / "bundle"

    return compile_model
