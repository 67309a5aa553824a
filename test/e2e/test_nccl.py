"""The CUDA back end keeps NCCL's and CUDA's rules, which the host emulation enforces."""

import pytest
import torch
from conftest import call, mpirun, refusal
from safetensors.torch import load_file

import kerf

# Of unequal lengths, so that replicas have steps of different kinds.
RUN = ["--tokens", "5,6,7", "--tokens", "8", "--tokens", "9,9", "--generate", 4, "--ignore-eos"]


@pytest.fixture
def on_cuda(checkpoint, bundle):
    """Compiles, and checks that a run gives the tokens of the CPU."""
    model = checkpoint("llama-tied")
    want = call("kerf-run", bundle(model), *RUN).stdout

    def check(options, *flags, **settings):
        compiled = bundle(model, "--target", "cuda", *options.split())
        assert call("kerf-run", compiled, *RUN, *flags, **settings).stdout == want
        return compiled

    return check


@pytest.mark.parametrize("launcher", [(), mpirun(2)], ids=["threads", "mpi"])
def test_the_watchdog_stays_out_of_a_communicator_in_use(launcher, on_cuda):
    on_cuda("--mesh tp=2", "--max-batch", 1, launcher=launcher, KERF_EMULATED_FAULT="slow-calls")


@pytest.mark.parametrize("launcher", [(), mpirun(3)], ids=["threads", "mpi"])
def test_small_sums_go_through_a_window_that_is_checked_at_the_start(launcher, on_cuda):
    compiled = on_cuda("--mesh tp=3 --overlap", launcher=launcher, KERF_NCCL_WINDOWS="1")
    fault = {"KERF_EMULATED_FAULT": "corrupt-window"}
    assert "checks the GPUs" in refusal("kerf-run", compiled, *RUN, KERF_NCCL_WINDOWS="1", **fault)
    call("kerf-run", compiled, *RUN, **fault)


def test_the_start_does_not_count_against_the_timeout(on_cuda):
    on_cuda("--mesh tp=2", "--timeout", 3, KERF_EMULATED_FAULT="slow-start")


@pytest.mark.parametrize(
    "options",
    ["--mesh dp=2 --shard-weights", "--mesh tp=2,pp=2", "--mesh dp=2,pp=2 --shard-weights"],
)
def test_ranks_meet_in_calls_of_one_capture(options, on_cuda):
    on_cuda(options)


def test_threads_go_on_while_one_waits_for_its_gpu(on_cuda, tmp_path):
    on_cuda("--mesh tp=2", "--trace", tmp_path / "trace", "--trace-ranks", 1)


def test_nccl_allocates_before_the_cache_is_sized(on_cuda):
    memory = {"KERF_EMULATED_MEMORY_MIB": "1000", "KERF_EMULATED_NCCL_MIB": "500"}
    compiled = on_cuda("--mesh tp=2", "--max-batch", 4096, "--step-tokens", 4096, **memory)
    memory["KERF_EMULATED_NCCL_MIB"] = "800"
    assert "there is room for 0 B" in refusal("kerf-run", compiled, *RUN, **memory)


def test_code_for_an_older_gpu_is_not_overlapped(on_cuda):
    on_cuda("--mesh tp=1", KERF_EMULATED_PTX="80")


def test_a_norm_waits_for_a_computed_weight():
    class Offset(torch.nn.LayerNorm):
        def forward(self, x):
            return torch.nn.functional.layer_norm(x, (8,), self.weight + 1, self.bias * 2)

    module, x = Offset(8), torch.randn(3, 8)
    with kerf.shard(module, (x,), target="cuda") as sharded:
        torch.testing.assert_close(sharded(x), module(x))


@pytest.mark.parametrize(
    "settings", [{"launcher": mpirun(1)}, {"PMI_SIZE": "1"}], ids=["mpirun", "pmi"]
)
def test_a_launcher_of_one_process_leaves_the_ranks_to_threads(settings, on_cuda):
    on_cuda("--mesh tp=3", **settings)


@pytest.mark.parametrize("name", ["prefetch-cache", "prefetch-weights", "time-gemms"])
def test_an_experiment_changes_no_result(name, checkpoint, bundle, tmp_path):
    compiled = bundle(checkpoint("llama-tied"), "--target=cuda", "--mesh=tp=3", "--dtype=bf16")
    flags = ["--tokens", ",".join(str(n % 60) for n in range(200)), "--generate=3", "--logits"]
    call("kerf-run", compiled, *flags, tmp_path / "usual")
    call("kerf-run", compiled, *flags, tmp_path / "tried", KERF_CUDA_EXPERIMENTS=name)
    usual, tried = (load_file(tmp_path / own)["logits.0"] for own in ("usual", "tried"))
    assert (tried - usual).norm() <= 0.02 * (name == "time-gemms") * usual.norm()
    # Without --logits, the head has room for far fewer rows than a step.
    call("kerf-run", compiled, *RUN, "--max-batch=2", KERF_CUDA_EXPERIMENTS=name)
    message = refusal("kerf-run", compiled, *RUN, KERF_CUDA_EXPERIMENTS=f"{name}, faster")
    assert "KERF_CUDA_EXPERIMENTS lists 'faster'" in message
