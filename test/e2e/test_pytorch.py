"""kerf.shard against PyTorch. Here "cuda" is the host emulation."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from conftest import call, download, mpirun, refusal
from modules import EXAMPLES, HEADS, KV_HEADS, WIDTH, Apple
from safetensors.torch import load_file, save_file
from torch import nn
from torch.export import Dim

import kerf


def assert_equal(sharded, module, inputs, bound=2e-5):
    got, want = sharded(**inputs), module(**inputs)
    assert type(got) is type(want)
    pairs = (
        [(got, want)]
        if isinstance(want, torch.Tensor)
        else zip(got.values(), want.values(), strict=True)
    )
    for ours, theirs in pairs:
        assert ours.shape == theirs.shape and ours.dtype == theirs.dtype
        assert (ours.double() - theirs.double()).norm() <= bound * theirs.double().norm()


@pytest.mark.parametrize(
    ("tp", "dynamic", "target"), [(2, False, "cpu"), (3, True, "cuda"), (5, True, "cpu")]
)
@pytest.mark.parametrize("name", EXAMPLES)
def test_results_equal_pytorch(name, tp, dynamic, target):
    example = EXAMPLES[name]
    module, shapes = example.module(), example.dynamic_shapes() if dynamic else None
    options = {"mesh": {"tp": tp}, "dynamic_shapes": shapes, "target": target}
    with kerf.shard(module, (), example.inputs(3, 7), **options) as sharded:
        for batch, length in [(3, 7), (1, 1), (2, 37)] if dynamic else [(3, 7)]:
            assert_equal(sharded, module, example.inputs(batch, length))
    counts = {"all_gather": example.all_gathers, "all_reduce": example.all_reduces}
    assert sharded.plan["collectives"] == {kind: n for kind, n in counts.items() if n}
    assert all(f"kerf.{op} " in sharded.ir for op in example.raised)


@pytest.mark.parametrize("tp", [1, 2, 3])
@pytest.mark.parametrize("family", ["Bert", "Llama"])
def test_linears_that_run_the_kernel_before_them(family, tp):
    """That takes more rows than one block has, and wide layers."""
    sizes = {"hidden_size": 320, "intermediate_size": 800, "num_attention_heads": 5}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=99, num_hidden_layers=2, use_cache=False, **sizes
    )
    module = transformers.AutoModel.from_config(config).eval()
    inputs = {"input_ids": torch.randint(99, (5, 90))}
    with kerf.shard(module, (), inputs, mesh={"tp": tp}, target="cpu", threads=2) as sharded:
        assert_equal(sharded, module, inputs)


@pytest.mark.parametrize("name", ["apple", "llama", "llama-eager"])
def test_repeated_heads_are_assigned_by_query_head(name):
    example = EXAMPLES[name]
    with torch.device("meta"):
        module, inputs = example.build().eval(), example.inputs(2, 5)
        sharded = kerf.shard(module, (), inputs, mesh={"tp": 3}, target="cpu")
    blocks = [block["ranks"] for block in sharded.plan["blocks"] if block["kind"] == "attention"]
    shares = [([0, 2], [0, 1]), ([2, 4], [0, KV_HEADS]), ([4, HEADS], [1, KV_HEADS])]
    first = [{"heads": q, "kv_heads": kv} for q, kv in shares]
    # The share with both key/value heads goes to another rank in the second layer.
    assert blocks == [first, first[1:] + first[:1]]
    with pytest.raises(kerf.KerfError, match="meta device"):
        sharded(**inputs)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_modules_and_idle_ranks(dtype, target):
    module, inputs = EXAMPLES["llama"].module().to(dtype), EXAMPLES["llama"].inputs(2, 9)
    with kerf.shard(module, (), inputs, mesh={"tp": 8}, target=target) as sharded:
        assert_equal(sharded, module, inputs, bound=8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_heads_of_one_feature(target):
    layer, x = (
        torch.nn.TransformerEncoderLayer(4, 4, 8, batch_first=True).eval(),
        torch.randn(2, 5, 4),
    )
    with kerf.shard(layer, (x,), mesh={"tp": 2}, target=target) as sharded:
        torch.testing.assert_close(sharded(x), layer(x), atol=1e-4, rtol=1e-4)


class Merged(nn.Module):
    """An MLP whose first weight has an adapter merged into it."""

    def __init__(self):
        super().__init__()
        shapes = (30, 12), (30, 2), (2, 12), (30, 12)
        self.up, self.b, self.a, self.down = (nn.Parameter(torch.randn(own)) for own in shapes)

    def forward(self, x):
        return (x @ (self.up + self.b @ self.a).T).relu() @ self.down


class Batched(nn.Module):
    """Experts that all see every token, with their gates and values interleaved."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(12, 4)
        self.up, self.down = (nn.Parameter(torch.randn(4, *own)) for own in ((12, 60), (30, 12)))

    def forward(self, x):
        scores = self.router(x)
        best, chosen = scores.topk(2)
        gates = torch.zeros_like(scores).scatter(1, chosen, best.softmax(1))
        both = torch.bmm(x * gates.T[..., None], self.up)
        return torch.bmm(both[..., ::2].sigmoid() * both[..., 1::2], self.down).sum(0)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", [Merged, Batched])
def test_computed_and_batched_weights_make_a_pattern(kind, target):
    module, x = kind(), torch.randn(5, 12)
    with kerf.shard(module, (), {"x": x}, mesh={"tp": 3}, target=target) as sharded:
        assert_equal(sharded, module, {"x": x})
    assert sharded.plan["collectives"]["all_reduce"] == 1
    assert [block["kind"] for block in sharded.plan["blocks"]].count("mlp") == 1


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(12, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(12, 30), nn.SiLU(), nn.Linear(30, 12)) for _ in range(4)
        )

    def forward(self, x):
        scores = self.router(x).softmax(1)
        best, chosen = scores.topk(2)
        gates = torch.zeros_like(scores).scatter(1, chosen, best)
        return x + sum(gates[:, n, None] * expert(x) for n, expert in enumerate(self.experts))


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_gated_experts_share_one_all_reduce(target):
    module, x = Gated(), torch.randn(5, 12)
    with kerf.shard(module, (), {"x": x}, mesh={"tp": 3}, target=target) as sharded:
        assert_equal(sharded, module, {"x": x})
    assert sharded.plan["collectives"]["all_reduce"] == 1


def test_examples_say_nothing_about_later_values():
    """Neither that two inputs are one tensor, nor that a mask is causal."""
    module = nn.Transformer(12, 3, 1, 1, 16, batch_first=True).eval()
    x, causal = torch.randn(2, 5, 12), nn.Transformer.generate_square_subsequent_mask(5)
    examples = {"src": x, "tgt": x, "src_mask": causal, "tgt_mask": causal}
    sharded = kerf.shard(module, (), examples, mesh={"tp": 2}, target="cpu")
    assert_equal(sharded, module, {name: torch.randn_like(y) for name, y in examples.items()})
    assert sharded.plan["collectives"] == {"all_reduce": 5}


def test_dtype_is_refused_where_it_would_round_positions():
    example = EXAMPLES["llama"]
    with pytest.raises(kerf.KerfError, match="makes floats of integers"):
        kerf.shard(example.module(), (), example.inputs(2, 9), dtype="bf16", target="cpu")


def real_inputs(name):
    if "vit" in name:
        return {"pixel_values": torch.rand(2, 3, 224, 224) * 2 - 1}
    tokenizer = transformers.AutoTokenizer.from_pretrained(download(name))
    return dict(
        tokenizer(
            ["A saw leaves a kerf as wide as its blade.", "Yes."], padding=True, return_tensors="pt"
        )
    )


@pytest.mark.parametrize(
    ("name", "kind", "lookups"),
    [("google-bert/bert-base-uncased", "AutoModel", 2),
     ("google/vit-base-patch16-224", "AutoModelForImageClassification", 0)],
)  # fmt: skip
def test_real_models(name, kind, lookups, bundle, tmp_path):
    module, inputs = (
        getattr(transformers, kind).from_pretrained(download(name)).eval(),
        real_inputs(name),
    )
    with kerf.shard(module, (), inputs, mesh={"tp": 5}, target="cpu") as sharded, torch.no_grad():
        assert_equal(sharded, module, inputs)
        assert sharded.plan["collectives"]["all_reduce"] == 2 * 12 + lookups
        sharded.save(tmp_path / "saved")
        want = module(**inputs)[0]
    save_file(inputs, tmp_path / "in")
    for tp in (2, 3):
        call(
            "kerf-run",
            bundle(tmp_path / "saved/model.mlir", "--mesh", f"tp={tp}"),
            "--weights",
            tmp_path / "saved",
            "--inputs",
            tmp_path / "in",
            "--outputs",
            tmp_path / "out",
        )
        assert (load_file(tmp_path / "out")["output.0"] - want).norm() < 2e-5 * want.norm()


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_saved_ir_runs_under_mpi(target, bundle, tmp_path):
    example, saved = EXAMPLES["bert"], tmp_path / "saved"
    module, inputs = example.module(), example.inputs(2, 11)
    options = {"dynamic_shapes": example.dynamic_shapes(), "target": "cpu"}
    kerf.shard(module, (), example.inputs(3, 5), **options).save(saved)
    assert '"encoder.layer.1.attention.self.query"' in (saved / "model.mlir").read_text()
    call(
        "kerf-opt",
        saved / "model.mlir",
        "-cse",
        "--kerf-auto-shard=tp=4",
        "-canonicalize",
        "-cse",
        "--kerf-verify-sharding",
    )
    compiled = bundle(saved / "model.mlir", "--mesh", "tp=3", "--target", target)
    run = [
        "kerf-run",
        compiled,
        "--weights",
        saved,
        "--inputs",
        tmp_path / "in",
        "--outputs",
        tmp_path / "out",
    ]
    save_file(inputs, tmp_path / "in")
    call(*run, launcher=mpirun(3))
    torch.testing.assert_close(
        load_file(tmp_path / "out")["output.1"], module(**inputs).pooler_output
    )

    (tmp_path / "out").unlink()
    save_file(
        {"input_ids": inputs["input_ids"] + 53, "input.1": inputs["attention_mask"]},
        tmp_path / "in",
    )
    assert "outside the table, whose ids are 0 to 52" in refusal(*run, launcher=mpirun(3))
    save_file({"input_ids": inputs["input_ids"]}, tmp_path / "in")
    assert "no tensor 'attention_mask', which the graph takes as i64 [?, ?]" in refusal(*run)
    assert "is no language model" in refusal("kerf-run", compiled, "--tokens", 1)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_bad_inputs_leave_it_working(target):
    example = EXAMPLES["bert"]
    module, good = example.module(), example.inputs(2, 5)
    sharded = kerf.shard(
        module, (), good, mesh={"tp": 3}, dynamic_shapes=example.dynamic_shapes(), target=target
    )
    for change, words in [
        ({"input_ids": good["input_ids"] - 60}, "word_embeddings: id -"),
        ({"input_ids": good["input_ids"].float()}, r"is f32 \[2, 5\], but the graph takes i64"),
        ({"attention_mask": torch.ones(2, 6).long()}, "dimension 1 of 'attention_mask' must equal"),
        (example.inputs(1, 41), "must be at most 40"),
    ]:
        with pytest.raises(kerf.KerfError, match=words):
            sharded(**good | change)
    with pytest.raises(TypeError, match="like the examples"):
        sharded(*good.values())
    assert_equal(sharded, module, dict(reversed(good.items())))
    sharded.close()
    with pytest.raises(kerf.KerfError, match="closed"):
        sharded(**good)


def test_one_error_lists_all_ops_that_cannot_run():
    class Unusual(nn.Module):
        def forward(self, x):
            return x.cummax(-1).values + x.round(decimals=2)

    module = nn.Sequential(Unusual(), nn.AvgPool2d(1, divisor_override=2), nn.Dropout(), Unusual())
    with pytest.raises(kerf.KerfError) as error:
        kerf.shard(module, (torch.randn(2, 4, 6),), target="cpu")
    assert str(error.value).splitlines()[1:] == [
        "  aten.cummax: in 0, 3",
        "  aten.round to decimals: in 0, 3",
        "  aten.avg_pool2d of integers, or with a divisor of its own: in 1",
        "  aten.native_dropout in training mode; call the module's eval() first: in 2",
    ]


def test_a_meta_module_runs_on_stored_weights(tmp_path):
    module, x = Apple().eval(), torch.randn(2, 4, WIDTH)
    save_file(module.state_dict(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        options = {"dynamic_shapes": [{1: Dim.AUTO}], "weights": tmp_path, "target": "cpu"}
        sharded = kerf.shard(Apple().eval(), (torch.empty(2, 9, WIDTH),), mesh={"tp": 2}, **options)
    torch.testing.assert_close(sharded(x), module(x))


def test_the_documented_example(capsys, monkeypatch, tmp_path):
    page = (Path(__file__).parents[2] / "docs/pytorch.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert capsys.readouterr().out == "{'all_reduce': 2}\n"


class GatedByInput(nn.Module):
    """As in WavLM, each head's part of the input scales its scores."""

    def __init__(self):
        super().__init__()
        self.norm, self.gate = nn.LayerNorm(20), nn.Linear(4, 1)
        self.projections = nn.ModuleList(nn.Linear(20, 20) for _ in range(4))

    def forward(self, x):
        h = self.norm(x)
        given = [h, *(own(h) for own in self.projections[:3])]
        parts, q, k, v = (own.unflatten(-1, (5, 4)).transpose(1, 2) for own in given)
        mixed = (q @ k.mT * self.gate(parts).sigmoid()).softmax(-1) @ v
        return x + self.projections[3](mixed.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_heads_that_read_the_layers_input_are_split(target):
    module, x = GatedByInput().eval(), torch.randn(2, 6, 20)
    sharded = kerf.shard(module, (x,), mesh={"tp": 3}, target=target)
    assert sharded.plan["collectives"] == {"all_reduce": 1}
    torch.testing.assert_close(sharded(x), module(x))


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_attention_may_return_the_mean_of_its_weights(target):
    module, inputs = nn.MultiheadAttention(20, 5).eval(), tuple(torch.randn(3, 6, 2, 20))
    sharded = kerf.shard(module, inputs, mesh={"tp": 3}, target=target)
    assert sharded.plan["collectives"] == {"all_reduce": 1, "all_gather": 1}
    torch.testing.assert_close(sharded(*inputs), module(*inputs))


@pytest.mark.parametrize(
    "summary",
    [lambda p: p.argmax(1), lambda p: p.argmax(-1), lambda p: p > 0.3, lambda p: (p > 0.3).sum(1)],
)
def test_attention_may_return_integers(summary):
    class Summarising(nn.MultiheadAttention):
        def forward(self, x):
            y, weights = super().forward(x, x, x, average_attn_weights=False)
            return y, summary(weights)

    torch.manual_seed(0)
    module, x = Summarising(20, 5).eval(), torch.randn(6, 2, 20)
    torch.testing.assert_close(kerf.shard(module, (x,), mesh={"tp": 2}, target="cpu")(x), module(x))
