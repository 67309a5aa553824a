"""kerf-compile --devices, and the hardware that it plans for."""

import json
import os
import re
from html.parser import HTMLParser

import pytest
from cases import FOUR_BITS, MODELS
from conftest import call, mpirun, plan_of, refusal

import kerf

LLAMA_70B = dict(
    model_type="llama", vocab_size=128256, hidden_size=8192, intermediate_size=28672,
    num_hidden_layers=80, num_attention_heads=64, num_key_value_heads=8,
    max_position_embeddings=131072, dtype="bfloat16",
)  # fmt: skip
LLAMA_8B = LLAMA_70B | dict(
    hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_attention_heads=32
)
GIB = 2**30


@pytest.fixture
def config(tmp_path):
    def write(values, name="model"):
        (tmp_path / f"{name}.json").write_text(json.dumps(values))
        return tmp_path / f"{name}.json"

    return write


@pytest.fixture
def choose(tmp_path):
    """The choice's JSON, with the plan's under "plan"."""

    def run(model, *flags):
        plan = plan_of(model, tmp_path, *flags, "--choice-json", tmp_path / "choice.json")
        return json.loads((tmp_path / "choice.json").read_text()) | {"plan": plan}

    return run


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [(["--devices", 3, "--hardware", "h100"], [80] * 3),
     (["--hardware", "rtx4090", "--memory", "7x24G,12G"], [24] * 7 + [12])],
)  # fmt: skip
def test_70b_fits_and_the_printed_options_pin_the_plan(flags, sizes, config, choose, tmp_path):
    choice = choose(config(LLAMA_70B), *flags)
    for rank, held in zip(choice["ranks"], choice["plan"]["ranks"], strict=True):
        needed = held["weight_bytes"] + 640 * held["kv_bytes_per_token"] + rank["arena_bytes"]
        assert needed < rank["capacity_bytes"] == sizes[rank["device"]] * GIB
    options = choice["plans"][0]["options"].split()
    assert plan_of(config(LLAMA_70B), tmp_path, *options) == choice["plan"]
    assert all(loser["reason"] for loser in choice["plans"][1:]) and len(choice["plans"]) > 2


def test_a_refusal_says_what_would_fit(config):
    words = refusal("kerf-compile", config(LLAMA_70B), "--hardware", "4xrtx4090")
    assert re.search(r"needs 3\d\.\d GiB and has 24.0 GiB, so it is .* short", words)
    assert "--quantize" in words
    count = int(re.search(r"(\d+) devices, that is", words)[1])
    call("kerf-compile", config(LLAMA_70B), "--hardware", "rtx4090", "--devices", count)
    refusal("kerf-compile", config(LLAMA_70B), "--hardware", "rtx4090", "--devices", count - 1)


def test_a_refusal_still_writes_the_choice(config, tmp_path):
    flags = ["--hardware", "2xrtx4090", "--choice-json", tmp_path / "choice.json"]
    words = refusal("kerf-compile", config(LLAMA_70B), *flags)
    choice = json.loads((tmp_path / "choice.json").read_text())
    assert choice["refusal"] in words and not choice["plans"][0]["fits"]


def test_70b_in_four_bits_fits_three_3090s(config, choose):
    awq = config(LLAMA_70B | {"quantization_config": {"quant_method": "awq"}}, "awq")
    for model, *flags in ([awq], [config(LLAMA_70B), "--quantize=int4"]):
        choice = choose(model, *flags, "--hardware", "3xrtx3090")
        assert choice["plan"]["mesh"] == {"tp": 3}
        for predicted, held in zip(choice["ranks"], choice["plan"]["ranks"], strict=True):
            assert predicted["weight_bytes"] == pytest.approx(held["weight_bytes"], rel=0.02)


def test_whole_groups_are_offered_where_they_hold_more(config, choose):
    chosen, offered, *_ = choose(config(LLAMA_70B), "--hardware", "7xrtx3090")["plans"]
    assert offered["options"] == chosen["options"] + " --whole-groups"
    assert offered["longest_context"] > 1.5 * chosen["longest_context"]


def test_the_requests_that_are_said_to_fit_do(config, choose, tmp_path):
    flags = [config(LLAMA_8B), "--hardware", "rtx4090", "--mesh", "tp=1", "--prompt", 4000]
    most = choose(*flags, "--report", tmp_path / "page")["plans"][0]["most_requests"]
    lead = (tmp_path / "page").read_text().partition("</h1>")[2][:500]
    assert f"Fits: the cache of {most} request(s)" in lead
    assert f"kerf compile {os.path.relpath(flags[0])} --mesh tp=1" in lead
    call("kerf-compile", *flags, "--batch", most)
    refusal("kerf-compile", *flags, "--batch", most + 1)


def test_a_cache_that_does_not_fit_gets_a_smaller_workload(config):
    command = ["kerf-compile", config(LLAMA_8B), "--hardware", "rtx4090", "--generate", 1]
    words = refusal(*command, "--prompt", 30000, "--batch", 4)
    call(*command, "--prompt", 30000, "--batch", re.search(r"- a batch of (\d+)", words)[1])
    call(*command, "--prompt", int(re.search(r"up to (\d+) tokens", words)[1]) - 1, "--batch", 4)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in FOUR_BITS])
def test_predicted_weights_are_the_plans(name, checkpoint, choose):
    for flags in (["tp=3,pp=2"], ["tp=3", "--split", "4,1,2", "--expert-parallel"]):
        choice = choose(checkpoint(name), "--prompt", 8, "--generate", 8, "--mesh", *flags)
        # It counts a row's bias on every rank, and FP8 scales for each row, as they lie in memory.
        weights = choice["plan"]["weights"]
        biases = sum(4 * weights[key]["shape"][0] for key in weights if key.endswith(".bias"))
        for predicted, held in zip(choice["ranks"], choice["plan"]["ranks"], strict=True):
            extra = predicted["weight_bytes"] - held["weight_bytes"]
            assert 0 <= extra <= biases + held["weight_bytes"] * 4 / 24 * ("fp8" in name)


def test_the_objective_and_the_links_decide(config, choose):
    model, four = config(LLAMA_8B), ["--devices", 4, "--hardware"]
    assert choose(model, *four, "h100")["plan"]["mesh"] == {"tp": 4}
    assert choose(model, *four, "l40s", "--objective", "throughput")["plan"]["mesh"]["tp"] < 4
    assert choose(model, *four, "l40s", "--nodes", 4, "--prompt", 8000)["plan"]["mesh"]["tp"] == 1
    assert choose(model, *four, "h100", "--mesh", "pp=2")["plan"]["mesh"] == {"tp": 2, "pp": 2}


def test_it_says_when_fewer_devices_are_faster(checkpoint):
    text = call("kerf-compile", checkpoint("gpt2"), "--hardware", "8xrtx4090").stdout
    assert "fewer devices are" in text and "chosen: --mesh tp=1\n" in text
    assert "from data sheets" in text
    assert "this machine" in call("kerf-compile", checkpoint("gpt2"), "--devices", 2).stdout


@pytest.mark.parametrize(
    ("hardware", "count", "device"),
    [("8xrtx3060,h100", 9, 8), ("l40s,rtx5090", 2, 1), ("rtx3060,h100", 1, 0)],
)
def test_the_best_card_is_found_anywhere(hardware, count, device, config, choose):
    choice = choose(
        config(LLAMA_8B), "--hardware", hardware, "--devices", count, "--mesh", "tp=1,pp=1,cp=1"
    )
    assert [rank["device"] for rank in choice["ranks"]] == [device]


def test_the_cards_are_those_that_the_ranks_will_get(config, choose):
    choice = choose(config(LLAMA_8B), "--hardware", "l40s,rtx5090", "--prompt", 32)
    assert "run it with --gpus 0,1" in choice["notes"]
    assert choice["ranks"][1]["weight_bytes"] > choice["ranks"][0]["weight_bytes"]
    given = choose(
        config(LLAMA_8B), "--hardware", "rtx4090,rtx4060", "--mesh", "tp=2", "--split", "1,3"
    )
    assert [rank["device"] for rank in given["ranks"]] == [1, 0]


def test_a_choice_can_be_pinned_beside_its_other_options(config, choose):
    flags = [
        "--hardware",
        "h100",
        "--memory",
        "80G,20G",
        "--objective",
        "throughput",
        "--prompt",
        8000,
    ]
    choice = choose(config(LLAMA_8B), *flags)
    assert (
        choose(config(LLAMA_8B), *flags, *choice["plans"][0]["options"].split())["plan"]
        == choice["plan"]
    )


def test_capacities_give_shares_and_stages(config, choose):
    for mesh, options in {"tp=2": "--split 3,1", "pp=2": "--stages 25,7"}.items():
        choice = choose(config(LLAMA_8B), "--mesh", mesh, "--memory", "24G,8G")
        assert choice["plans"][0]["options"].endswith(options)
        larger, smaller = (rank["weight_bytes"] for rank in choice["plan"]["ranks"])
        assert larger / smaller == pytest.approx(3, rel=0.15)


@pytest.mark.parametrize("launcher", [(), mpirun(2)], ids=["threads", "mpi"])
@pytest.mark.parametrize(("split", "gpu"), [("3,1", 1), ("1,3", 0)])
def test_the_larger_share_takes_the_larger_card(split, gpu, launcher, checkpoint, bundle):
    made = bundle(checkpoint("qwen2"), "--target", "cuda", "--mesh", "tp=2", "--split", split)
    done = call("kerf-bench", made, "--prompt", 2, "--generate", 1, "--repeat", 1, "--json",
                launcher=launcher, KERF_EMULATED_GPUS="2",
                KERF_EMULATED_MEMORY_MIB_1="9000")  # fmt: skip
    assert json.loads(done.stdout)["device"].startswith(f"GPU {gpu} ")


def test_the_default_for_cuda_is_what_nvidia_smi_lists(config, tmp_path):
    def compile_for(*cards, **options):
        script = tmp_path / "nvidia-smi"
        script.write_text("#!/bin/sh\n" + "".join(f"echo '{card}'\n" for card in cards))
        script.chmod(0o755)
        return call("kerf-compile", config(LLAMA_8B), "--target", "cuda", "--devices", 2,
                    PATH=f"{tmp_path}:{os.environ['PATH']}", **options)  # fmt: skip

    text = compile_for("24564, NVIDIA GeForce RTX 4090", "8192, NVIDIA GeForce RTX 3070").stdout
    assert "this machine, NVIDIA GeForce RTX 4090 of 24.0 GiB + NVIDIA GeForce RTX 3070" in text
    assert "no data sheet" in compile_for("46068, NVIDIA L40", status=1).stderr
    assert (
        "has no GPU, so name yours with --hardware; this assumes 2 x a100" in compile_for().stdout
    )


@pytest.mark.parametrize(("target", "launcher"), [("cpu", ()), ("cuda", ()), ("cpu", mpirun(2))])
def test_a_calibrated_profile_is_hardware(target, launcher, checkpoint, choose, tmp_path):
    file = tmp_path / "profile.json"
    call("kerf-bench", "--calibrate", "--target", target, "-o", file, launcher=launcher,
         KERF_EMULATED_GPUS="2")  # fmt: skip
    choice = choose(checkpoint("gpt2"), "--hardware", file, "--mesh", "tp=2")
    assert choice["hardware"].endswith("Speeds are measured")
    assert choice["plans"][0]["per_token_s"] > 0


def test_a_profile_sets_the_speeds(config, choose):
    device = {"memory": "20G", "bytes_per_s": 1e12, "flops": 1e14, "launch_s": 1e-12}
    profile = config({"devices": [device]}, "profile")
    [plan] = choose(config(LLAMA_8B), "--hardware", profile)["plans"]
    matrices = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    assert plan["per_token_s"] == pytest.approx(2 * (matrices + 128256 * 4096) / 1e12, rel=0.02)
    assert plan["first_token_s"] == pytest.approx(2 * 512 * matrices / 1e14, rel=0.1)


@pytest.mark.parametrize(("batch", "bandwidth"), [(1, 2e10), (2, 1.2e10)])
def test_only_context_parallel_ranks_with_a_token_share_the_bandwidth(
    batch, bandwidth, config, choose
):
    core = {"memory": "64G", "bytes_per_s": 2e10, "flops": 1e12, "launch_s": 1e-12}
    host = {"cores": 2, "bytes_per_s": 2.4e10, "memory": "64G"}
    link = {"latency_s": 1e-9, "bytes_per_s": 1e12}
    profile = config({"devices": [core], "host": host, "link": link}, "profile")
    flags = ["--hardware", profile, "--mesh", "cp=2", "--batch", batch]
    [plan] = choose(config(LLAMA_8B), *flags)["plans"]
    matrices = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336) + 128256 * 4096
    assert plan["per_token_s"] == pytest.approx(2 * matrices / bandwidth, rel=0.02)


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--hardware", "h1000"], "neither a file nor a preset (b200, "),
     (["--memory", "24G,lots"], "--memory: "),
     (["--memory", "24,8"], "for GiB, write 24G"),
     ({"devices": [{"preset": "l4", "count": 2.5}]}, "whole number"),
     (["--devices", 3, "--memory", "24G,8G"], "--memory has 2 devices, but there are 3"),
     (["--devices", 6, "--nodes", 4], "6 devices cannot be in 4 nodes"),
     (["--devices", 2, "--mesh", "tp=4"], "only 2 device"),
     (["--mesh", "tp=3", "--split", "3,1"], "one for each rank of tp=3"),
     (["--mesh", "tp=2", "--split", "1,0"], "from 1 to"),
     (["--devices", 2, "--prompt", 200000], "past the model's context length"),
     ({"devices": [{"preset": "h100", "flop": 1}]}, 'unknown key "flop"'),
     ({"devices": [{"memory": "8G"}]}, '"bytes_per_s"'),
     ({"version": 2}, "format version 2")],
)  # fmt: skip
def test_bad_options_are_named(flags, words, config):
    flags = ["--hardware", config(flags, "profile")] if isinstance(flags, dict) else flags
    assert words in refusal("kerf-compile", config(LLAMA_8B), *flags)


def test_the_report_stands_alone_and_names_stay_text(tmp_path):
    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            seen.update([tag, *dict(attributes)])

        def handle_data(self, data):
            text.append(data)

    seen, text, name = set(), [], "<script src=x>&"
    (tmp_path / f"{name}.json").write_text(json.dumps(MODELS["qwen2"]))
    ir = call("kerf-translate", "--import-hf", tmp_path / f"{name}.json").stdout
    (tmp_path / f"{name}.mlir").write_text(ir.replace("self_attn", name))
    call("kerf-compile", tmp_path / f"{name}.mlir", "--mesh", "tp=3", "--report", tmp_path / "page")
    Page().feed((tmp_path / "page").read_text())
    assert "svg" in seen and not seen & {"script", "src", "href", "link"}
    assert f"{name}.mlir" in text and any(f"{name}.q_proj" in piece for piece in text)
    assert "key/value head 0, replicated on 2 ranks" in text


def test_python_takes_the_options(checkpoint):
    with kerf.load(checkpoint("qwen2"), target="cpu", devices=2) as engine:
        want = engine.generate_ids([[3, 4]], max_new_tokens=5)
    options = dict(mesh={"tp": 2}, memory=["3G", "1G"], whole_groups=True, batch=2)
    with kerf.load(checkpoint("qwen2"), target="cpu", **options) as engine:
        assert engine.generate_ids([[3, 4]], max_new_tokens=5) == want
        larger, smaller = (rank["weight_bytes"] for rank in engine.plan["ranks"])
        assert larger > 2 * smaller


@pytest.mark.parametrize(
    ("dtype", "given", "offered"),
    [("bfloat16", dict(devices=2, memory=24), "devices memory int4"),
     ("bfloat16", dict(devices=1, memory=24), "devices memory"),
     ("bfloat16", dict(devices=4, memory=24), "devices memory FP8"),
     ("bfloat16", dict(mesh="tp=3", memory=25), "devices memory FP8"),
     ("float32", dict(mesh="tp=2,pp=2", memory=40), "devices memory bf16"),
     ("float32", dict(devices=2, memory=40), "devices memory FP8"),
     ("bfloat16", dict(devices=2, memory=80, batch=16, prompt=9000),
      "devices memory batch tokens FP8")],
)  # fmt: skip
def test_each_remedy_fits_when_it_is_followed(dtype, given, offered, tmp_path):
    def words(**changes):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B | {"dtype": dtype}))
        options = {key: value for key, value in (given | changes).items() if value}
        options["memory"] = f"{options['memory']}G"
        flags = [f"--{key}={value}" for key, value in options.items()]
        return ["kerf-compile", tmp_path, "--hardware", "rtx3090", *flags]

    followed = []
    for line in refusal(*words()).partition("What would fit:\n")[2].splitlines():
        number = int(re.search(r"\d+", line)[0])
        narrow = {"dtype": "bf16"} if "bf16" in line else {}
        kind, changes = next(
            (kind, changes)
            for word, kind, changes in [
                ("% more", "memory", {"memory": given["memory"] * (100 + number) / 100}),
                ("devices", "devices", {"devices": number, "mesh": None}),
                ("tokens", "tokens", {"prompt": number - 8, "generate": 8}),
                ("batch", "batch", {"batch": number}),
                ("fp8", "FP8", {"quantize": "fp8"}),
                ("int4", "int4", {"quantize": "int4"}),
                ("bf16", "bf16", {}),
            ]
            if word in line
        )
        call(*words(**changes, **narrow))
        followed.append(kind)
    assert followed == offered.split()
