"""Models by name, from a hub of the test's own on the loopback interface."""

import hashlib
import json
import re
import shlex
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from conftest import call, refusal
from safetensors.torch import load_file, save_file
from spelling import recite, save_model, spell

MAIN, OLD = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        if server.is_silent:
            server.closing.wait()
            return
        pattern = r"(?:/api/models)?/[^/]+/[^/]+(?:/(revision|resolve)/([^/]+)/?(.*))?"
        kind, revision, name = re.fullmatch(pattern, path).groups()
        commit = {None: MAIN, "main": MAIN, "v1": OLD}.get(revision, revision)
        if commit not in server.commits:
            return self.answer(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        files = {file.name: file.read_bytes() for file in server.commits[commit].iterdir()}
        ids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if kind != "resolve" and not server.lists_files:
            return self.answer(b"", 403, {})
        if kind == "resolve" and name not in files:
            return self.answer(b"", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if kind == "resolve":
            server.fetched.add(name)
            return self.answer(files[name], 200, {"X-Repo-Commit": commit, "ETag": ids[name]})
        info = {"id": "own/model", "sha": commit, "siblings": [{"rfilename": name} for name in ids]}
        return self.answer(json.dumps(info).encode(), 200, {})

    do_HEAD = do_GET

    def answer(self, content, status, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.is_silent, server.closing, server.fetched = False, threading.Event(), set()
    server.lists_files = True
    server.commits = {MAIN: save_model(tmp_path / "main")}
    recite(tmp_path / "main", [*spell("abc"), 2])
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    threading.Thread(target=server.serve_forever).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


def generate(*flags):
    return call("kerf", "generate", "own/model", "a", "--raw", "--target", "CPU", *flags)


@pytest.mark.parametrize("lists_files", [True, False])
def test_the_shards_that_the_index_names(lists_files, hub):
    hub.lists_files = lists_files
    folder = hub.commits[MAIN]
    tensors = load_file(folder / "model.safetensors")
    names = {name: f"weights_{at % 2}.safetensors" for at, name in enumerate(tensors)}
    for file in set(names.values()):
        save_file({name: tensors[name] for name in names if names[name] == file}, folder / file)
    (folder / "model.safetensors").rename(folder / "model-other.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    assert generate().stdout == "bc\n" and "model-other.safetensors" not in hub.fetched


def test_a_revision_is_pinned_and_recorded(hub, tmp_path):
    hub.commits[OLD] = shutil.copytree(hub.commits[MAIN], tmp_path / "old")
    recite(hub.commits[OLD], [*spell("axy"), 2])
    assert generate("--revision", "v1").stdout == "xy\n" and generate().stdout == "bc\n"
    call("kerf", "compile", "own/model", "--revision", "v1", "--pack", "-o", tmp_path / "b")
    source = json.loads((tmp_path / "b/bundle.json").read_text())["source"]
    assert source == {"repository": "own/model", "commit": OLD}
    assert "Revision Not Found" in refusal("kerf", "compile", "own/model", "--revision", "v9")
    assert "local path" in refusal("kerf", "compile", tmp_path / "old", "--revision", "v1")


def test_a_silent_hub_leaves_the_cache(hub):
    call("kerf", "compile", "own/model")
    assert "model.safetensors" not in hub.fetched
    assert "warning" not in generate().stderr
    hub.is_silent = True
    done = generate()
    assert done.stdout == "bc\n"
    assert "using the cached own/model, since the hub failed: it did not answer" in done.stderr


def test_a_cache_with_some_of_the_files_is_completed(hub, tmp_path):
    (hub.commits[MAIN] / "generation_config.json").write_text('{"eos_token_id": 2}')
    generate()
    next(tmp_path.glob("cache/*/snapshots/*/generation_config.json")).unlink()
    generate()
    assert list(tmp_path.glob("cache/*/snapshots/*/generation_config.json"))


def test_an_adapter_is_refused_before_any_weights_come(hub):
    (hub.commits[MAIN] / "adapter_config.json").write_text("{}")
    assert "adapter" in refusal("kerf", "generate", "own/model", "a")
    assert "model.safetensors" not in hub.fetched


def test_the_planning_example_of_the_readme(hub, tmp_path, monkeypatch):
    config = dict(
        model_type="qwen2", hidden_size=3584, intermediate_size=18944, num_hidden_layers=28,
        num_attention_heads=28, num_key_value_heads=4, vocab_size=152064, dtype="bfloat16",
    )  # fmt: skip
    (hub.commits[MAIN] / "config.json").write_text(json.dumps(config))
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    words = shlex.split(re.search(r"^kerf compile .*--devices.*$", readme, re.MULTILINE)[0])
    monkeypatch.chdir(tmp_path)
    assert words[2] == "Qwen/Qwen2.5-7B" and "chosen: --mesh tp=3" in call(*words).stdout
    assert (tmp_path / "plan.html").exists()


def test_the_help_of_compile_lists_its_options():
    listed = set(re.findall(r"--[\w-]+", call("kerf", "compile", "--help").stdout))
    assert listed >= {*re.findall(r"--[\w-]+", call("kerf-compile", "--help").stdout), "--revision"}
