"""`kerf serve`, through the openai client and plain HTTP."""

import json
import os
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import reference
import torch
from conftest import edit_json, mpirun
from servers import serving
from spelling import CONFIG, recite, save_model, save_tokenizer, spell

import kerf
from kerf import cli
from kerf.serving import parsing

HELLO = [{"role": "user", "content": "hello"}]
ENDLESS = {"prompt": "a", "max_tokens": 900_000, "ignore_eos": True, "stream": True}
TEMPLATE = (
    "{{ bos_token }}{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"
    "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
    "{{ c.function.arguments.to }}{% endfor %}{% endfor %}{{ ending }}"
)
CUT = {"type": "function", "function": {"name": "cut", "parameters": {
    "$schema": "http://json-schema.org/draft-04/schema#",
    "type": "object", "required": ["to"], "additionalProperties": False,
    "properties": {"to": {"$ref": "#/$defs/size"}}, "$defs": {"size": {"enum": [1, 2]}},
}}}  # fmt: skip


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("served"))
    save_tokenizer(folder, chat_template=TEMPLATE)
    edit_json(folder / "config.json", max_position_embeddings=1_000_000)
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.9, top_k=1)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--mesh=tp=2", "--target=cpu", "--max-requests=8", "--max-body-size=64K"]
    with serving(folder, *flags, "--max-batch=4") as server:
        yield server
        assert "hello" not in server.log() and "Traceback" not in server.log()


def chat(server, messages=HELLO, **options):
    options = {"max_tokens": 12} | options
    return server.client.chat.completions.create(model="m", messages=messages, **options)


def test_a_chat_is_the_engines_text_streamed_or_not(server, folder):
    with kerf.load(folder, target="cpu") as engine:
        (want,) = engine.generate([HELLO], max_new_tokens=12)
    whole = chat(server)  # The model's own top-k makes it greedy.
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (want, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (6, 12)
    parts = [{"role": "user", "content": [{"type": "text", "text": "hello"}]}]
    *chunks, last = chat(server, parts, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == want
    assert chunks[0].choices[0].delta.role == "assistant" and last.usage == whole.usage


def test_samples_are_seeded_and_share_their_prompt(server):
    long = [{"role": "user", "content": "hello " * 20}]
    options = dict(n=3, seed=-5, extra_body={"top_k": -1, "cache_salt": "a"})
    first, streamed = chat(server, long, **options), ["", "", ""]
    for chunk in chat(server, long, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert [choice.message.content for choice in first.choices] == streamed
    assert len(set(streamed)) == 3 and first.usage.prompt_tokens_details.cached_tokens == 0
    for salt, cached in [("a", 112), ("a\0b", 0)]:
        usage = chat(server, long, extra_body={"cache_salt": salt}).usage
        assert usage.prompt_tokens_details.cached_tokens == cached


def test_echo_gives_the_scores_of_transformers(server, folder):
    prompts = [spell("a kerf is a cut"), spell("é")]
    for most in (0, 2):
        answer = server.client.completions.create(
            model="m", prompt=prompts, echo=True, logprobs=2, max_tokens=most
        )
        for prompt, choice in zip(prompts, answer.choices, strict=True):
            with torch.no_grad():
                want = reference.load(folder)(torch.tensor([prompt])).logits[0].log_softmax(-1)
            first, *scores = choice.logprobs.token_logprobs
            assert first is None and len(scores) == len(prompt) - 1 + most
            want = want[range(len(prompt) - 1), prompt[1:]].tolist()
            assert scores[: len(want)] == pytest.approx(want, abs=1e-4)
    assert answer.choices[0].text.startswith("".join(answer.choices[0].logprobs.tokens[:15]))
    assert answer.choices[0].text.startswith("a kerf is a cut")
    assert answer.choices[1].logprobs.text_offset[:3] == [0, 0, 1]


def test_min_tokens_holds_off_every_stop(server):
    first, second = spell("ab")
    biases = {"logit_bias": {first: 100, second: 50}}
    by_id = chat(server, **biases, extra_body={"min_tokens": 3, "stop_token_ids": [first]})
    by_text = chat(server, **biases, stop="a", extra_body={"min_tokens": 3})
    assert [one.choices[0].message.content for one in (by_id, by_text)] == ["bbb", "aaa"]


def test_a_tokens_bytes_are_its_own(server):
    (byte,) = spell("\udcc3")
    choice = chat(server, logprobs=True, top_logprobs=2, logit_bias={byte: 100}).choices[0]
    assert [one.bytes for one in choice.logprobs.content] == [[0xC3]] * 12
    assert len(choice.logprobs.content[0].top_logprobs) == 2


def test_a_forced_call_follows_its_schema_and_comes_back(server):
    named = {"type": "function", "function": {"name": "cut"}}
    choice = chat(server, tools=[CUT], tool_choice=named, max_tokens=900).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "cut")
    assert json.loads(call.function.arguments)["to"] in (1, 2)
    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    assert chat(server, [*HELLO, choice.message, result], tools=[CUT]).usage.prompt_tokens == 14


def test_reasoning_calls_and_stop_strings_in_a_models_text(tmp_path):
    pieces = [
        "<think>",
        "why",
        "</think>",
        "so\n",
        "<tool_call>",
        '{"name": "cut", "arguments": {"to": 2}}',
        "</tool_call>",
    ]
    reference.save_checkpoint(CONFIG, tmp_path)
    save_tokenizer(tmp_path, chat_template=TEMPLATE, extra_special_tokens=["<think>", "</think>"])
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    first = len(tokenizer["model"]["vocab"])
    tokenizer["model"]["vocab"] |= {piece: first + at for at, piece in enumerate(pieces)}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    recite(tmp_path, [*spell("o"), *range(first, first + len(pieces)), 2])
    with serving(tmp_path, "--target=cpu") as server:
        for ending in ("", "<think>"):
            options = dict(
                tools=[CUT], temperature=0, extra_body={"chat_template_kwargs": {"ending": ending}}
            )
            message = chat(server, **options).choices[0].message
            assert (message.reasoning_content, message.content) == ("why", "so")
            assert message.tool_calls[0].function.arguments == '{"to": 2}'
        *_, last = chat(server, stream=True, **options)
        assert last.choices[0].finish_reason == "tool_calls"
        stopped = chat(server, temperature=0, stop="o\n<to")
        assert (stopped.choices[0].message.content, stopped.choices[0].finish_reason) == (
            "s",
            "stop",
        )
        assert stopped.usage.completion_tokens == 5


OWN = {"start_anchor": "[A]", "fields": {
    "thinking": {"open": "[T]", "close": "[/T]"}, "content": {},
    "tool_calls": {"open": "[C]", "close": "[/C]", "repeats": True, "content": "json"},
}}  # fmt: skip
TYPED = [{"function": {"name": "f", "parameters": {
    "properties": {"a": {"type": "string"}, "b": {}, "c": {"$ref": "#/$defs/c"}},
    "$defs": {"c": {"enum": ["1"]}},
}}}]  # fmt: skip


@pytest.mark.parametrize(
    ("template", "text", "want"),
    [
        (None, " a <think> b", {"content": " a <think> b"}),
        (None, "<think>\nno end", {"reasoning_content": "no end"}),
        (None, '<tool_call>{"name": "f", "ar', {"content": '<tool_call>{"name": "f", "ar'}),
        (None, "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter><parameter=b>1</parameter>"
               "</function>\n</tool_call>\n", {"tool_calls": 'f{"a": "1", "b": 1}'}),
        (None, "a <tool_call>{bad}</tool_call> b", {"content": "a <tool_call>{bad}</tool_call> b"}),
        (None, '<tool_call>{"name": "f", "arguments": {"a": NaN}}', None),
        (None, "<tool_call><function=f><parameter=a>x<parameter=b>1</parameter></function>", None),
        (None, "<tool_call><function=f><parameter=c>1</parameter></function>",
         {"tool_calls": 'f{"c": "1"}'}),
        (OWN, 'a[/T]b[C]{"name": "f"}[/C]',
         {"reasoning_content": "a", "content": "b", "tool_calls": "f{}"}),
        (OWN, "[/T]b[C]{oops[/C]!", {"content": "b[C]{oops[/C]!"}),
    ],
)  # fmt: skip
@pytest.mark.parametrize("size", [1, 2, 5])
def test_an_answer_parses_however_it_is_cut(template, text, want, size):
    parser = (
        parsing.Templated(template, "[A][T]", ())
        if template
        else parsing.Tagged(True, False, TYPED)
    )
    found = [one for at in range(0, len(text), size) for one in parser.feed(text[at : at + size])]
    got = {}
    for field, value in [*found, *parser.finish()]:
        got[field] = got.get(field, "") + "".join(value)
    assert got == (want or {"content": text})


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"model": "other"}, 404, "does not exist"),
        ({"messages": []}, 400, "messages"),
        ({"temperature": -1}, 400, "temperature"),
        ({"min_tokens": 3, "max_tokens": 2}, 400, "min_tokens"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, 400, "ignore_eos"),
        ({"n": 129}, 400, "n: "),
        ({"n": 9}, 400, "max_requests is 8"),
        ({"typical_p": 0.5}, 400, "typical_p is not supported"),
        ({"reasoning_effort": "low"}, 400, "reasoning_effort"),
        ({"logit_bias": {"999": 1}}, 400, "outside the vocabulary"),
        ({"response_format": {"type": "json_schema"}}, 400, "lacks its json_schema"),
        ({"tool_choice": "required"}, 400, "not in tools"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "cannot set"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "only text"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "JSON"),
        ({"user": "x" * 70_000}, 413, "--max-body-size"),
    ],
)
def test_refusals(server, change, status, message):
    answer = server.http.post(
        "/v1/chat/completions", content=json.dumps({"messages": HELLO} | change)
    )
    assert answer.status_code == status and message in answer.json()["error"]["message"]


def test_what_is_not_a_request(server):
    post = server.http.post
    assert post("/v1/completions", content=b"[" * 9999).status_code == 400
    assert post("/v1/completions", content=iter([b" " * 40_000] * 2)).status_code == 413
    assert post("/v1/completions", json={"prompt": []}).status_code == 400
    assert post("/v1/embeddings").json()["error"]["message"].startswith("Not Found")
    assert post("/v1/completions", headers={"Origin": "http://page.example"}).status_code == 403
    marked = b'\xef\xbb\xbf{"prompt": "a", "suffix": null, "typical_p": null}'
    assert post("/v1/completions", content=marked).status_code == 200


def test_a_full_queue_refuses_and_a_disconnect_cancels(server):
    with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"n": 8}):
        with pytest.raises(openai.RateLimitError):
            chat(server)
        server.until("kerf_waiting_requests", 4)
    server.until("kerf_held_tokens", 0)
    with pytest.raises(openai.APITimeoutError):
        chat(server, max_tokens=900_000, timeout=0.5, extra_body={"ignore_eos": True})
    server.until("kerf_running_requests", 0)


def test_another_address_needs_a_key(folder, capsys, monkeypatch):
    monkeypatch.delenv("KERF_API_KEY", raising=False)
    for flags, message in [(["--host=0.0.0.0"], "needs --api-key"), (["--api-key="], "is empty")]:
        assert cli.main(["serve", str(folder), *flags]) == 1
        assert message in capsys.readouterr().err


def test_sigterm_drains(folder):
    with serving(folder, "--target=cpu", "--api-key=k", "--drain-seconds=3", key="k") as server:
        assert (
            server.http.get("/v1/models", headers={"Authorization": "Bearer j"}).status_code == 401
        )
        assert server.http.get("/health").status_code == 200
        brief, endless = (
            chat(server, max_tokens=most, stream=True, extra_body={"ignore_eos": True})
            for most in (1500, 900_000)
        )
        server.process.terminate()
        assert list(brief)[-1].choices[0].finish_reason == "length"
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        assert server.process.wait(60) == 0


def test_a_failed_rank_ends_the_requests_and_the_process(folder):
    with serving(
        folder, "--mesh=tp=2", "--target=cpu", "--timeout=2", launcher=mpirun(2)
    ) as server:
        stream = chat(server, max_tokens=900_000, stream=True, extra_body={"ignore_eos": True})
        next(stream)
        ranks = subprocess.check_output(["pgrep", "-P", str(server.process.pid)]).split()
        os.kill(max(map(int, ranks)), signal.SIGSTOP)
        with pytest.raises(openai.APIError, match="rank"):
            list(stream)
        assert server.process.wait(60) != 0


def test_soak(folder, pytestconfig):
    """With disconnects, bad bodies and a cache for a few requests."""
    count = 5000 if pytestconfig.option.sample >= 1 else 1000
    draw = random.Random(0)
    prompts = ["hello " * draw.randrange(12) + "".join(draw.choices("abc", k=9)) for _ in range(40)]
    with kerf.load(folder, target="cpu", prefix_cache=False, speculate="off") as engine:
        texts = engine.generate(prompts, chat=False, max_new_tokens=20)
    with serving(folder, "--mesh=tp=2", "--target=cpu", "--kv-memory=64K") as server:

        def ask(number):
            index, kind = random.Random(number).randrange(len(prompts)), number % 10
            body = {"prompt": prompts[index], "max_tokens": 20, "stream": kind < 4}
            if kind == 0:
                with server.http.stream(
                    "POST", "/v1/completions", json=body | ENDLESS | {"max_tokens": 200}
                ):
                    return
            if kind == 9:
                broken = json.dumps(body)[: -1 - number % 20]
                assert server.http.post("/v1/completions", content=broken).status_code == 400
                return
            text = server.http.post("/v1/completions", json=body).raise_for_status().text
            chunks = text.split("data: ")[1:-1] if body["stream"] else [text]
            assert "".join(json.loads(c)["choices"][0]["text"] for c in chunks) == texts[index]

        memory = []
        with ThreadPoolExecutor(12) as pool:
            for first in range(0, count, count // 4):
                list(pool.map(ask, range(first, first + count // 4)))
                memory.append(server.metric("process_resident_memory_bytes"))
        server.until("kerf_held_tokens", 0)
        assert server.metric("kerf_preemptions_total") and server.metric(
            "kerf_cached_prompt_tokens_total"
        )
        assert memory[-1] - memory[1] < 2 << 20 and "Traceback" not in server.log()
