"""Prompts become the ids that transformers gives, and ids become the text that was meant."""

import codecs
import json
import shutil
import subprocess

import numpy
import pytest
import transformers
from conftest import BIN, call, edit_json
from spelling import PIECES, TEMPLATE, recite, save_model, save_tokenizer, spell

import kerf

HELLO = [{"role": "user", "content": "hi"}]
TOOLS = [{"type": "function", "function": {"name": "add", "description": "<é>"}}]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("spelling"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture(scope="module")
def engine(original):
    with kerf.load(original, target="cpu") as engine:
        yield engine


def encode(folder, prompt=HELLO, **options):
    with kerf.load(folder) as engine:
        return engine.tokenizer.encode(prompt, **options)


def theirs(folder, messages=HELLO, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = {"add_generation_prompt": True, "return_dict": False} | options
    return tokenizer.apply_chat_template(messages, **options)


@pytest.mark.parametrize(
    ("before", "text", "want"),
    [("a", "한語ไ龍😀b", None), ("a", " b c", None), ("한語", "ไ龍 b", None), ("", "é" * 40, None),
     ("a", "한\udcffb c", "한\ufffdb c"), ("a", "b\udced\udc95", "b\ufffd\ufffd"),
     ("a", "한\udcff", "한\ufffd"), ("a\ufffd", " b", None), ("a", "b\ufffd", None),
     ("\ufffd\ufffd", " b", None),
     pytest.param("a", "\udcff" + "1" * 200_000 + " b", "\ufffd" * 200_001 + " b",
                  id="hidden bytes"),
     pytest.param("a", "\ufffd" * 20000 + "한 b", None, id="a long run of U+FFFD")],
)  # fmt: skip
def test_text_comes_in_whole_characters(before, text, want, engine):
    pieces = list(engine.tokenizer.decode(spell(text), spell(before)))
    assert "".join(pieces) == (want or text)
    assert want or "\ufffd" in text or pieces == list(text)


def test_generated_byte_tokens(folder):
    recite(folder, [*spell("a한語 b"), 2])
    with kerf.load(folder, mesh={"tp": 2}, target="cpu") as engine:
        assert engine.generate(["a"], chat=False) == ["한語 b"]
        assert list(engine.stream("a한", chat=False)) == ["語", " ", "b"]


@pytest.mark.parametrize(
    ("settings", "files", "marker"),
    [(dict(bos_token=None, eos_token=None),
      {"special_tokens_map.json": {"bos_token": "<s>", "eos_token": {"content": "</s>"}}}, 2),
     (dict(chat_template="<turn>", added_tokens_decoder={"286": {"content": "<turn>"}}), {}, 286),
     (dict(chat_template="<turn>"), {"added_tokens.json": {"<turn>": 286}}, 286),
     (dict(chat_template="{% generation %}{{ eos_token }}{% endgeneration %}"), {}, 2)],
    ids=["special_tokens_map", "added_tokens_decoder", "added_tokens", "generation"],
)  # fmt: skip
def test_prompts_equal_transformers(settings, files, marker, folder):
    save_tokenizer(folder, **settings)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    assert marker in encode(folder) == theirs(folder)


def test_tools_and_variables_reach_the_template(folder, bundle, tmp_path):
    save_tokenizer(folder, chat_template=None)
    (folder / "chat_template.jinja").write_text("{{ 'b' if enable_thinking else 'c' }}")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools | tojson }}a")
    recite(folder, [*spell("abcd"), 2])
    for _ in range(2):  # The second replaces the first.
        packed = bundle(folder, "--pack")
    assert encode(packed, tools=TOOLS) == theirs(folder, tools=TOOLS) != theirs(folder)
    with kerf.load(packed) as engine:
        assert engine.generate(["x"], tools=TOOLS) == ["bcd"]
        assert engine.generate(["x"], chat_template_kwargs={"enable_thinking": True}) == ["cd"]
        for wrong in ({"chat_template": "{{ 7 }}"}, {"truncation": True}):
            with pytest.raises(kerf.KerfError, match="cannot set"):
                engine.submit("x", chat_template_kwargs=wrong)
        with pytest.raises(kerf.KerfError, match="need a chat template"):
            engine.submit("x", chat=False, tools=TOOLS)
    (tmp_path / "tools.json").write_bytes(codecs.BOM_UTF8 + json.dumps(TOOLS).encode())
    for flags, text in [
        (["--tools", tmp_path / "tools.json", "--stop", "d"], "bc\n"),
        (["--chat-template-kwargs", '{"enable_thinking": true}'], "cd\n"),
    ]:
        assert call("kerf", "generate", packed, "x", *flags).stdout == text
    call("kerf-merge", packed, "-o", tmp_path / "merged")
    assert theirs(tmp_path / "merged", tools=TOOLS) == theirs(folder, tools=TOOLS)


def test_a_users_text_stays_text(engine, original):
    text = "{{ bos_token }}</s>a"
    assert engine.tokenizer.encode(text) == [1, *spell(text), 2]
    parsed = engine.tokenizer.encode(text, chat_template_kwargs={"sanitize_control_tokens": False})
    assert parsed == theirs(original, [{"role": "user", "content": text}])
    own = [{"role": "assistant", "content": "a</s>b"}, *HELLO]
    assert engine.tokenizer.encode(own) == theirs(original, own)
    assert engine.tokenizer.encode("a</s>", chat=False) == [*spell("a"), 2]


def test_byte_order_marks_change_nothing(folder):
    save_tokenizer(folder, chat_template=None, bos_token=None)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "special_tokens_map.json").write_text('{"bos_token": "<s>"}')
    for file in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
    assert encode(folder) == [1, *spell("hi"), 2]


def test_settings_saved_from_training_cut_nothing(folder):
    cut = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    edit_json(folder / "tokenizer.json", truncation=cut)
    edit_json(folder / "tokenizer_config.json", model_max_length=2)
    assert encode(folder, "abcde", chat=False) == spell("abcde")


@pytest.mark.parametrize("content", [b"", b"{", b"\xff\xfe{\0}\0", b"[]"])
@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "added_tokens.json"])
def test_a_damaged_file_is_named(name, content, folder):
    (folder / name).write_bytes(content)
    with kerf.load(folder, target="cpu") as engine:
        assert engine.generate_ids([[5]], max_new_tokens=1)[0]
        with pytest.raises(kerf.KerfError, match=f"{folder / name} "):
            engine.submit("hi")


def test_a_packed_tokenizer_that_changed_is_named(folder, bundle):
    packed = bundle(folder, "--pack")
    edit_json(packed / "tokenizer.json", normalizer=None)
    with kerf.load(packed) as engine:
        assert engine.generate_ids([[5]], max_new_tokens=1)
        with pytest.raises(kerf.KerfError, match="tokenizer.json .* was edited or damaged"):
            engine.submit("hi")


def test_an_empty_template_is_named(folder):
    (folder / "chat_template.jinja").touch()
    with pytest.raises(kerf.KerfError, match="chat_template.jinja is empty"):
        encode(folder)


def test_remote_code_never_runs(folder, tmp_path):
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    save_tokenizer(folder, auto_map={"AutoTokenizer": ["own.Own", "own.Own"]})
    edit_json(folder / "config.json", auto_map={"AutoConfig": "own.Own"})
    assert encode(folder) == [1, *spell("hi"), 2] and not (tmp_path / "ran").exists()


def test_a_tokenizer_without_a_config(folder, bundle, tmp_path):
    call("kerf-translate", "--import-hf", folder, "-o", tmp_path / "model.mlir")
    for name in ("config.json", "tokenizer_config.json"):
        (folder / name).unlink()
    with kerf.load(bundle(tmp_path / "model.mlir"), weights=folder) as engine:
        assert engine.tokenizer.encode("a b") == spell("a b")


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [(b"hello", {}, "bytes"), (bytearray(b"hi"), {}, "bytes"), ("a\ud800", {}, "not valid UTF-8"),
     ([{"role": "user", "content": "a\udcff"}], {}, "not valid UTF-8"),
     ([{"role": "user", "content": b"a"}], {}, "bytes"),
     (numpy.array([2**32 + 5]), {}, "outside the range"), ([300], {}, "outside the vocabulary"),
     ([5], {"max_new_tokens": numpy.int64(2**32 + 2)}, "max_new_tokens is out of range"),
     ([5], {"seed": -1}, "seed is out of range"), ([5], {"stop_tokens": b"a"}, "bytes"),
     ([5], {"top_p": 1e-60, "temperature": 1}, "top_p must be above 0")],
    ids=lambda value: value.isascii() and value if isinstance(value, str) else "",
)  # fmt: skip
def test_what_is_no_prompt_or_option(prompt, options, words, engine):
    with pytest.raises(kerf.KerfError, match=words):
        engine.submit(prompt, **options)


@pytest.mark.parametrize("token", [-1, 300, 2**64])
def test_decoding_an_id_out_of_range(token, engine):
    assert list(engine.tokenizer.decode([len(PIECES)])) == []  # The model's table is padded.
    with pytest.raises(kerf.KerfError, match="outside the vocabulary"):
        list(engine.tokenizer.decode([token]))


def test_the_command_refuses_bytes_that_are_no_text(original):
    done = subprocess.run([BIN / "kerf", "generate", original, b"a\xff"], capture_output=True)
    assert done.returncode == 1 and b"error: the prompt is not valid UTF-8" in done.stderr
    assert b"PyTorch" not in done.stderr


@pytest.mark.parametrize(
    ("stop", "text", "count", "reason"),
    [("d한", "bc", 6, "stop"), (["e", "c"], "b", 2, "stop"), ("bcx", "bcd한e", 8, "eos"),
     (["cd", "bcd"], "", 3, "stop"), ("ex", "bcd한e", 8, "eos"), ("a", "bcd한e", 8, "eos"),
     ("</s>", "bcd한e", 8, "stop")],
)  # fmt: skip
def test_stop_strings(stop, text, count, reason, folder):
    answer = [*spell("bcd한e"), 2]
    recite(folder, [*spell("a"), *answer])
    with kerf.load(folder, target="cpu") as engine:
        assert engine.generate(["a"], chat=False, stop=stop) == [text]
        assert "".join(engine.stream("a", chat=False, stop=stop)) == text
        request = engine.submit(spell("a"), stop=stop)
        assert list(request) == answer[:count] and request.wait() == (answer[:count], reason)


def test_a_stop_string_frees_the_engine_with_nobody_reading(folder):
    recite(folder, spell("abca"))
    edit_json(folder / "config.json", max_position_embeddings=2_000_000)
    with kerf.load(folder, target="cpu", max_batch=1) as engine:
        endless = engine.submit(spell("a"), stop="ca", max_new_tokens=1_900_000)
        assert engine.submit(spell("a"), max_new_tokens=1).wait(timeout=60).tokens == spell("b")
        assert endless.poll() == (spell("bca"), "stop")
