"""The prefix cache, speculation, scores, schemas and asyncio, through the Python engine."""

import asyncio
import json
import random
import threading

import pytest
import reference
import torch
from spelling import save_model

import kerf

PLAIN = dict(prefix_cache=False, speculate="off", timed_chunks=False)
MESHES = {
    "tp3": dict(mesh={"tp": 3}),
    "pp2-dp2": dict(mesh={"pp": 2, "dp": 2}),
    "tp2-overlap": dict(mesh={"tp": 2}, overlap=True, sequence_parallel=True),
    "cp2-tp2": dict(mesh={"cp": 2, "tp": 2}),
}
# Windows, keys that change with the length, latents with an indexer, and recurrent state.
KINDS = [(model, mesh) for model in ("qwen2", "phi3-longrope") for mesh in MESHES]
KINDS += [(model, mesh) for model in ("glm-dsa", "qwen3.5", "jamba") for mesh in list(MESHES)[:3]]
SCHEMA = {
    "type": "object", "required": ["kind", "sizes"], "additionalProperties": False,
    "properties": {"kind": {"enum": ["saw", "läßt"]},
                   "sizes": {"type": "array", "maxItems": 2, "items": {"type": "boolean"}}},
}  # fmt: skip


def ids(count, seed=0):
    return random.Random(seed).choices(range(3, 60), k=count)


@pytest.mark.sampled
@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize(("model", "mesh"), KINDS)
def test_a_cached_prefix_gives_the_same(model, mesh, target, checkpoint, tmp_path):
    kerf.compile(checkpoint(model), tmp_path / "b", dtype="f32", target=target, **MESHES[mesh])
    options = dict(max_new_tokens=6, ignore_eos=True, logprobs=True)

    def chat(**limits):
        with kerf.load(tmp_path / "b", max_batch=4, **limits) as engine:
            prompt, turns = ids(70), []
            for turn in range(3):
                turns += engine.submit_all([prompt], n=1 + turn % 2, **options)
                prompt = prompt + turns[-1].wait().tokens + ids(9, turn)
            assert all(turn.wait().reason for turn in turns)
            return [(turn.cached_tokens(), turn.logprobs()) for turn in turns]

    cached, plain = chat(speculate="ngram"), chat(**PLAIN)
    assert [count for count, _ in plain] == [0] * 4
    assert cached[0][0] == 0 and cached[3][0] >= 64 and max(cached[1][0], cached[2][0]) >= 64
    for (_, got), (_, want) in zip(cached, plain, strict=True):
        assert [one.token for one in got] == [one.token for one in want]
        assert [one.logprob for one in got] == pytest.approx(
            [one.logprob for one in want], abs=2e-4
        )


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("drafter", ["ngram", "model"])
def test_speculation_gives_the_same_tokens(drafter, target, checkpoint):
    folder, prompts = checkpoint("qwen2"), [ids(5) * 4, ids(30)]
    ways = [dict(temperature=t, seed=3, max_new_tokens=40, ignore_eos=True) for t in (0, 0.3)]

    def generate(speculate):
        with kerf.load(folder, mesh={"tp": 2}, target=target, speculate=speculate) as engine:
            return [engine.generate_ids(prompts, **way) for way in ways], engine.stats()

    (got, stats), (want, none) = (
        generate(folder if drafter == "model" else drafter),
        generate("off"),
    )
    assert got == want
    assert none.draft_tokens == 0 < stats.accepted_draft_tokens
    if drafter == "model":  # It is the model itself.
        assert stats.steps < none.steps / 3


def test_a_draft_model_needs_the_same_tokenizer(checkpoint, tmp_path):
    reference.save_checkpoint(
        dict(model_type="gpt2", vocab_size=3000, n_embd=8, n_head=2, n_layer=1), tmp_path
    )
    with pytest.raises(kerf.KerfError, match="must share a tokenizer"):
        kerf.load(checkpoint("qwen2"), mesh={"tp": 2}, target="cpu", speculate=tmp_path)


@pytest.mark.sampled
@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("mesh", [*MESHES, "one"])
@pytest.mark.parametrize("model", ["llama-tied", "gemma2"])
def test_scores_are_those_of_transformers(model, mesh, target, checkpoint):
    folder, prompt = checkpoint(model), ids(90)

    def check(got, tokens, start):
        with torch.no_grad():
            want = reference.load(folder)(torch.tensor([tokens])).logits[0].log_softmax(-1)
        assert [one.token for one in got] == tokens[start:]
        for (token, logprob, top), row in zip(got, want[start - 1 :], strict=False):
            assert [logprob, *top.values()] == pytest.approx(row[[token, *top]].tolist(), abs=2e-4)
            assert list(top.values()) == pytest.approx(row.topk(3).values.tolist(), abs=2e-4)

    with kerf.load(
        folder, dtype="f32", target=target, max_batch=2, **MESHES.get(mesh, {})
    ) as engine:
        check(engine.score([prompt], top_logprobs=3)[0], prompt, 1)
        check(engine.score([prompt[:70]], [prompt[70:]], top_logprobs=3)[0], prompt, 70)
        assert engine.score([[5]]) == [[]]
        for temperature in (0, 1.5):
            request = engine.submit(prompt, score_from=88, top_logprobs=3, max_new_tokens=4,
                                    temperature=temperature, ignore_eos=True)  # fmt: skip
            tokens = prompt + request.wait().tokens
            check(request.logprobs(), tokens, 88)
            assert request.cached_tokens() >= 64


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def speller(request, tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("speller"))
    with kerf.load(folder, mesh={"tp": 2}, target=request.param) as engine:
        yield engine


def test_a_schema_holds_for_a_model_that_knows_no_json(speller):
    free = speller.submit("a", max_new_tokens=30, ignore_eos=True)
    texts = speller.generate(
        ["a", "b", "c"], json_schema=SCHEMA, temperature=1, seed=0, max_new_tokens=900
    )
    for answer in map(json.loads, texts):
        assert answer["kind"] in ("saw", "läßt") and set(answer["sizes"]) <= {True, False}
    assert len(free.wait().tokens) == 30
    bans = dict(no_repeat_ngram_size=2, min_new_tokens=50)
    (text,) = speller.generate(["a"], json_schema={"const": "aaaa"}, **bans)
    assert json.loads(text) == "aaaa"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(json_schema={"type": "cat"}), "JSON schema"),
        (dict(json_schema={"$ref": "file:///schema.json"}), "JSON schema"),
        (dict(top_logprobs=21), "from 0 to 20"),
        (dict(score_from=9), "prompt's length"),
    ],
)
def test_refusals(speller, options, message):
    with pytest.raises(kerf.KerfError, match=message):
        speller.submit("a", **options)


def test_one_loop_serves_many_clients(speller):
    prompts = [letter * 3 for letter in "abcdefghijklmnopqrstuvwx"]
    options = dict(max_new_tokens=5, stop=["q"])
    want = speller.generate(prompts, **options)

    async def read(prompt):
        return "".join([piece async for piece in speller.submit(prompt, **options).text_async()])

    async def main():
        threads = threading.active_count()
        assert await asyncio.gather(*map(read, prompts)) == want
        assert threading.active_count() <= threads + 1  # That for stop strings.
        assert await speller.generate_async(prompts[:2], **options) == want[:2]
        assert "".join([piece async for piece in speller.stream_async("aaa", **options)]) == want[0]
        endless = speller.submit("a", max_new_tokens=2000, ignore_eos=True)
        assert (await endless.wait_async(tokens=2)).tokens
        endless.cancel()
        assert (await endless.wait_async()).reason == "cancelled"

    for _ in range(2):
        asyncio.run(main())
