"""Models from the hub, through the Python package. Skipped where they cannot be downloaded."""

from functools import cache

import pytest
import reference
import torch
import transformers
from conftest import call, download, mpirun, refusal

import kerf
from kerf import cli
from kerf.files import Snapshot
from kerf.text import FILES, Tokenizer

CHAT, PLAIN = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
PROMPT = "Why is the sky blue? Ünïcödé 🌍"


@cache
def expected(name):
    """transformers' prompt ids, 64 greedy tokens, and the text of the first 24."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(download(name))
    model = transformers.AutoModelForCausalLM.from_pretrained(download(name), dtype=torch.float32)
    message = [{"role": "user", "content": PROMPT}]
    encoded = (
        tokenizer.apply_chat_template(message, add_generation_prompt=True, return_dict=True)
        if name == CHAT
        else tokenizer(PROMPT)
    )
    ids = encoded["input_ids"]
    model.generation_config.eos_token_id = None
    # Without a mask, transformers would take the prompt's end tokens for padding.
    prompt = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids)).long()}
    new = model.generate(**prompt, max_new_tokens=64, do_sample=False)[0, len(ids) :]
    return ids, new.tolist(), tokenizer.decode(new[:24], clean_up_tokenization_spaces=False)


@pytest.mark.parametrize(("tp", "mpi"), [*((tp, False) for tp in range(1, 6)), (2, True)])
@pytest.mark.parametrize("name", [CHAT, PLAIN])
def test_greedy_tokens_equal_transformers(name, tp, mpi, bundle):
    ids, tokens, _ = expected(name)
    compiled = bundle(download(name), "--mesh", f"tp={tp}", "--dtype", "f32")
    flags = [*reference.token_flags([ids]), "--generate", 64, "--ignore-eos"]
    done = call("kerf-run", compiled, *flags, launcher=mpirun(tp) if mpi else ())
    assert len(tokens) == 64 and reference.parse_lines(done.stdout) == [tokens]


@pytest.mark.parametrize("name", [CHAT, PLAIN])
def test_text_through_python(name):
    ids, tokens, text = expected(name)
    with kerf.load(name, mesh={"tp": 2}, dtype="f32", target="cpu") as engine:
        assert engine.tokenizer.encode(PROMPT) == ids
        assert engine.generate(["Hello", PROMPT], max_new_tokens=24)[1] == text
        pieces = list(engine.stream(PROMPT, max_new_tokens=24))
        assert "".join(pieces) == text and len(pieces) > 5
        assert engine.generate_ids([ids], max_new_tokens=5) == [tokens[:5]]
        assert "".join(engine.tokenizer.decode(engine.tokenizer.encode(PROMPT, False))) == PROMPT
        assert engine.plan["mesh"] == {"tp": 2}
        with pytest.raises(kerf.KerfError, match="outside the range of ids"):
            engine.generate_ids([[2**32 + 1]])
        with pytest.raises(kerf.KerfError, match="a stop string is not valid UTF-8"):
            engine.generate([PROMPT], stop=["\udcff"])
        with pytest.raises(TypeError, match="list of prompts"):
            engine.generate(PROMPT)
    with pytest.raises(kerf.KerfError, match="closed"):
        engine.generate([PROMPT])


@pytest.mark.parametrize("name", [CHAT, PLAIN])
def test_the_export_writes_the_same_text(name, capfd):
    text = expected(name)[2]
    flags = ["--frontend=export", "--mesh=tp=3", "--target=cpu", "--dtype=f32"]
    assert cli.main(["generate", name, PROMPT, *flags, "--max-new-tokens=24"]) == 0
    assert capfd.readouterr().out == text + "\n"


@pytest.mark.parametrize("launcher", [(), mpirun(2)], ids=["threads", "mpi"])
def test_the_generate_command(launcher):
    text = expected(CHAT)[2]
    flags = ["--mesh", "tp=2", "--dtype", "f32", "--max-new-tokens", 24]
    done = call("kerf", "generate", CHAT, *flags, PROMPT, launcher=launcher, KERF_EMULATED_GPUS="1")
    assert done.stdout == text + "\n"
    assert "on cpu, since there are only 1 GPU(s)" in done.stderr


def test_the_compile_command(tmp_path):
    download(CHAT)
    assert "9 heads of 64 on 3 kv" in call("kerf", "compile", CHAT, "--mesh", "tp=4").stdout
    call("kerf", "compile", CHAT, "-o", tmp_path / "b")
    assert call("kerf", "generate", tmp_path / "b", "Hi", "--max-new-tokens", 3).stdout.strip()
    assert "compiled bundle" in refusal("kerf", "generate", tmp_path / "b", "Hi", "--mesh", "tp=2")
    assert "does not exist" in refusal("kerf", "generate", tmp_path / "absent", "Hi")


def test_a_stop_string_in_a_token_that_ends_inside_a_character():
    tokenizer = Tokenizer(Snapshot(download(CHAT), FILES))
    stream, (word, mixed, *_) = tokenizer.stream(stop=[" "]), tokenizer.encode("ok 🌍", False)
    assert "".join(tokenizer.decode([mixed])) == " \ufffd"
    assert stream.step(word) + stream.step(mixed) == "ok" and stream.stopped
