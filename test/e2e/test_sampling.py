"""Seeds, penalties, biases and min_p, against transformers. Here "cuda" is the host emulation."""

import json
import math
import shutil
from collections import Counter

import pytest
import reference
import torch
from conftest import call, edit_json, mpirun, refusal
from safetensors.torch import load_file

import kerf

PROMPT, COUNT = list(range(3, 150, 2)), 16
MESHES = [("cpu", {"tp": 1}), ("cpu", {"tp": 2, "cp": 2}), ("cuda", {"tp": 2, "pp": 2})]


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama-tied"), tmp_path / "model")


def theirs(folder, **options):
    prompt = torch.tensor([PROMPT])
    options |= {"max_new_tokens": COUNT, "eos_token_id": None, "do_sample": False}
    output = reference.load(folder).generate(prompt, attention_mask=prompt * 0 + 1, **options)
    return output[0, len(PROMPT) :].tolist()


def ours(engine, **options):
    return engine.submit(PROMPT, max_new_tokens=COUNT, ignore_eos=True, **options)


def by_counts(presence, frequency):
    def process(ids, scores):
        counts = torch.bincount(ids[0, len(PROMPT) :], minlength=scores.shape[1])
        return scores - presence * (counts > 0) - frequency * counts

    return [process]


@pytest.mark.parametrize(("target", "mesh"), MESHES)
def test_penalties_and_biases(target, mesh, folder):
    plain = theirs(folder)
    biases = {plain[0]: -math.inf, 7: 1.5, 100: 2.0}
    listed = [[[token], max(bias, -1e30)] for token, bias in biases.items()]
    cases = [
        ({}, {}),
        ({"repetition_penalty": 1.4},) * 2,
        # The bias makes one token repeat, so that these have something to do.
        *(({"logit_bias": {7: 6}} | own, {"sequence_bias": [[[7], 6.0]]} | same) for own, same in [
            ({}, {}),
            ({"no_repeat_ngram_size": 2},) * 2,
            ({"presence_penalty": 4}, {"logits_processor": by_counts(4, 0)}),
            ({"frequency_penalty": 0.9}, {"logits_processor": by_counts(0, 0.9)}),
        ]),
        ({"logit_bias": biases, "repetition_penalty": 1.2},
         {"sequence_bias": listed, "repetition_penalty": 1.2}),
    ]  # fmt: skip
    with kerf.load(folder, mesh=mesh, target=target, dtype="f32", step_tokens=50) as engine:
        requests = [ours(engine, **own) for own, _ in cases]
        got = [request.wait().tokens for request in requests]
    assert got == [theirs(folder, **options) for _, options in cases]
    assert len(set(map(tuple, got))) == len(cases)


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_the_models_penalties_apply_in_python_alone(file, folder, bundle):
    plain = theirs(folder)
    settings = {"repetition_penalty": 1.4, "suppress_tokens": [plain[0]], "no_repeat_ngram_size": 3}
    want = theirs(folder, **settings)
    (folder / "generation_config.json").unlink()
    if not (folder / file).exists():
        (folder / file).write_text("{}")
    edit_json(folder / file, **settings, do_sample=True, temperature=3.0)
    compiled = bundle(folder, "--pack", "--dtype", "f32")
    with kerf.load(compiled) as engine:
        assert ours(engine).wait().tokens == want != plain
        off = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "logit_bias": {plain[0]: 0}}
        assert ours(engine, **off).wait().tokens == plain
    flags = [*reference.token_flags([PROMPT]), "--generate", COUNT, "--ignore-eos"]
    assert reference.parse_lines(call("kerf-run", compiled, *flags).stdout) == [plain]


@pytest.mark.parametrize("prompt", [PROMPT, [9]], ids=["long", "one token"])
def test_the_models_rules_for_places_and_sequences(prompt, folder):
    model, ids = reference.load(folder), torch.tensor([prompt])

    def generated(**settings):
        output = model.generate(ids, attention_mask=ids * 0 + 1, max_new_tokens=COUNT, **settings)
        return output[0, len(prompt) :].tolist()

    plain = generated(eos_token_id=None)
    cases = [
        {"eos_token_id": plain[1], "min_new_tokens": 5},
        {"eos_token_id": plain[1], "min_length": len(prompt) + 3},
        {"begin_suppress_tokens": [plain[0]], "forced_bos_token_id": 7},
        {"forced_eos_token_id": 8},
        {"bad_words_ids": [plain[1:3]], "sequence_bias": [[[plain[0], 5], 0.5]]},
        {"sequence_bias": [[[*plain[:2], 11], 50.0]]},
    ]
    edit_json(folder / "config.json", eos_token_id=None)
    for settings in cases:
        (folder / "generation_config.json").write_text(json.dumps(settings))
        with kerf.load(folder, target="cpu", dtype="f32") as engine:
            [got] = engine.generate_ids([prompt], max_new_tokens=COUNT)
        assert got == generated(**{"eos_token_id": None} | settings) != plain, settings


def test_what_the_generation_config_cannot_do_is_named(folder):
    edit_json(folder / "generation_config.json", num_beams=4)
    with pytest.warns(UserWarning, match="sets num_beams, but Kerf is greedy"):
        kerf.load(folder, target="cpu").close()
    edit_json(folder / "generation_config.json", num_beams=1, guidance_scale=2)
    with pytest.raises(kerf.KerfError, match="sets guidance_scale, which Kerf cannot apply"):
        kerf.load(folder, target="cpu")
    edit_json(folder / "generation_config.json", guidance_scale=1, repetition_penalty="1.1")
    with pytest.raises(kerf.KerfError, match="generation_config.json: repetition_penalty"):
        kerf.load(folder, target="cpu")


def test_the_command_takes_them_and_keeps_the_models_logits(folder, bundle, tmp_path):
    command = ["kerf-run", bundle(folder, "--mesh", "tp=2", "--dtype", "f32"), "--ignore-eos"]
    command += [*reference.token_flags([PROMPT]), "--generate", COUNT]
    flags = ["--repetition-penalty", 1.2, "--presence-penalty", 0.5, "--frequency-penalty", 0.25,
             "--logit-bias", "7=2,9=-inf", "--logits", tmp_path / "logits"]  # fmt: skip
    [tokens] = reference.parse_lines(call(*command, *flags, launcher=mpirun(2)).stdout)
    options = {"sequence_bias": [[[7], 2.0], [[9], -1e30]], "repetition_penalty": 1.2}
    assert tokens == theirs(folder, logits_processor=by_counts(0.5, 0.25), **options)
    with torch.no_grad():
        want = reference.load(folder)(torch.tensor([PROMPT + tokens[:-1]])).logits[0].float()
    got = load_file(tmp_path / "logits")["logits.0"]
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert "ID=BIAS" in refusal(*command, "--logit-bias", "7:2", status=2)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_min_p(target, folder):
    with torch.no_grad():
        shares = (reference.load(folder)(torch.tensor([[9]])).logits[0, 0] / 0.7).softmax(0)
    kept = (shares >= 0.4 * shares.max()).nonzero().flatten().tolist()
    with kerf.load(folder, target=target, dtype="f32") as engine:
        options = {"temperature": 0.7, "min_p": 0.4, "seed": 0, "max_new_tokens": 1}
        counts = Counter(token for [token] in engine.generate_ids([[9]] * 400, **options))
    assert sorted(counts) == kept and 1 < len(kept) < 20


def test_no_seed_is_a_fresh_one(folder, bundle):
    compiled, options = bundle(folder), {"temperature": 2.0, "max_new_tokens": 30}
    with kerf.load(compiled) as engine:

        def answers(**seed):
            batches = [
                engine.generate_ids([[5]] * 2, ignore_eos=True, **options, **seed) for _ in "ab"
            ]
            return [tokens for batch in batches for tokens in batch]

        assert len(set(map(tuple, answers() + answers(seed=None)))) == 8
        first, second, *again = answers(seed=0)
    assert again == [first, second] and first != second
    flags = ["--tokens", 5, "--temperature", 2, "--generate", 30, "--ignore-eos"]
    assert reference.parse_lines(call("kerf-run", compiled, *flags).stdout) == [first]


@pytest.mark.parametrize(
    ("options", "words"),
    [({"repetition_penalty": 0}, "above 0"), ({"repetition_penalty": -1}, "above 0"),
     ({"presence_penalty": math.nan}, "finite"), ({"min_p": 1.5, "temperature": 1}, "from 0 to 1"),
     ({"logit_bias": {179: 1}}, "biased token 179"), ({"logit_bias": {2**32: 1}}, "range of ids"),
     ({"logit_bias": {1: math.inf}}, "minus infinity"), ({"logit_bias": {"a": 1}}, "token ids"),
     ({"logit_bias": dict.fromkeys(range(179), -math.inf)}, "ban every token"),
     ({"stop": ""}, "not empty"), ({"stop": [3]}, "stop_tokens")],
    ids=lambda value: value if isinstance(value, str) else json.dumps(list(value)),
)  # fmt: skip
def test_bad_options(options, words, checkpoint):
    with (
        kerf.load(checkpoint("llama-tied"), target="cpu") as engine,
        pytest.raises(kerf.KerfError, match=words),
    ):
        engine.submit([1], **options)
