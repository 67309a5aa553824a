"""SmolLM2-135M-Instruct behind `kerf serve` at tp=2 on two cores.

usage: serving.py CLIENTS [load] [cache] [gaps] [scores] [speculation]

CLIENTS is a folder with the commands guidellm, lm-eval and llama-server.
"""

import asyncio
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from statistics import median

sys.path.append(str(Path(__file__).parents[1] / "e2e"))

import httpx  # noqa: E402
from checkpoints import write_gguf  # noqa: E402
from cpu import report  # noqa: E402
from servers import serving  # noqa: E402

import kerf  # noqa: E402
from kerf import hub  # noqa: E402

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
FLAGS = ("--mesh=tp=2", "--target=cpu")
CLIENTS, REQUESTS, PROMPT, GENERATE, ROUNDS = 16, 48, 128, 128, 3
PARAGRAPH = (
    "A kerf is the slit that a saw leaves in wood, and its width is the wood that the cut turns "
    "into dust. A carpenter who forgets it will find that every board comes out a little short. "
    "Thin blades waste less, but they wander more easily and they heat up faster. For that reason "
    "a workshop keeps several saws, and marks on which side of the line each cut should fall."
)
CORRECT = "Correct the spelling in this text, and repeat all of it:"
CHOICES = [
    ("The capital of France is", ["Paris", "Rome", "a kind of cheese"]),
    ("Water freezes when it gets", ["cold", "loud", "very, very famous"]),
    (PARAGRAPH + " A kerf is made by", ["a saw", "a hammer", "naïve cafés"]),
]


def fresh_ids(count):
    return random.choices(range(100, 40000), k=count)


def seconds_of_session(session):
    """The processor time of its processes, by their ids."""
    times = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = file.read_text().rpartition(")")[2].split()
            if int(fields[3]) == session:
                times[file] = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return times


class Contest:
    def __init__(self, clients, scratch):
        self.clients, self.scratch = clients, scratch
        self.folder = hub.resolve(MODEL, with_weights=True)

    def generate_load(self, address):
        """Tokens a second, as measured and without the generator's processor time; and the
        prompts' mean length."""
        output = self.scratch / "load.json"
        command = [
            self.clients / "guidellm", "run", "--disable-console",
            "--backend", f"kind=openai_http,target={address}",
            "--tokenizer", f"kind=huggingface_auto,model={self.folder}",
            "--profile", f"kind=concurrent,streams={CLIENTS}",
            "--constraint", f"kind=max_requests,count={REQUESTS}",
            "--data", f"kind=synthetic_text,prompt_tokens={PROMPT},output_tokens={GENERATE}",
            "--seed", f"kind=static,value={random.randrange(1 << 30)}",
            "--output", f"kind=json,path={output}",
        ]  # fmt: skip
        samples, times = [], {}
        with subprocess.Popen(
            command, start_new_session=True, stdout=subprocess.DEVNULL
        ) as process:
            while process.poll() is None:
                times |= seconds_of_session(process.pid)
                samples.append((time.time(), sum(times.values())))
                time.sleep(0.25)
        assert process.returncode == 0
        done = json.loads(output.read_text())["benchmarks"][0]["requests"]["successful"]
        assert len(done) == REQUESTS, f"only {len(done)} requests were answered"
        start = min(one["request_start_time"] for one in done)
        end = max(one["request_end_time"] for one in done)
        used = [seconds for when, seconds in samples if start <= when <= end]
        tokens = sum(one["output_tokens"] for one in done)
        prompt = sum(one["prompt_tokens"] for one in done) // REQUESTS
        # On two cores, a rank waits for the one that the generator has displaced.
        return tokens / (end - start), tokens / (end - start - used[-1] + used[0]), prompt

    def bare_rate(self, engine, prompt):
        # The chat template's opening is the same for all, and so is cached.
        opening, left = engine.tokenizer.encode("")[:24], list(range(REQUESTS))
        options = dict(max_new_tokens=GENERATE, temperature=1, ignore_eos=True)

        async def client():
            while left:
                left.pop()
                ids = opening + fresh_ids(prompt - len(opening))
                await engine.submit(ids, **options).wait_async()

        async def everyone():
            await asyncio.gather(*(client() for _ in range(CLIENTS)))

        start = time.monotonic()
        asyncio.run(everyone())
        return REQUESTS * GENERATE / (time.monotonic() - start)

    @contextmanager
    def llama(self):
        write_gguf(self.folder, "bf16", file := self.scratch / "model.gguf")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = [self.clients / "llama-server", "-m", file, "--host", "127.0.0.1", "--port", port,
                   "-t", 2, "-np", CLIENTS, "-c", 512 * CLIENTS]  # fmt: skip
        with subprocess.Popen(
            [*map(str, command)], stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        ) as process:
            try:
                while process.poll() is None:
                    with suppress(httpx.HTTPError):
                        httpx.get(f"http://127.0.0.1:{port}/health").raise_for_status()
                        break
                    time.sleep(0.2)
                yield f"http://127.0.0.1:{port}"
            finally:
                process.terminate()

    def load(self):
        with (
            serving(MODEL, *FLAGS) as server,
            kerf.load(MODEL, mesh={"tp": 2}, target="cpu") as engine,
        ):
            rounds = []
            for _ in range(ROUNDS):
                plain, net, prompt = self.generate_load(server.address)
                rounds.append((plain, net, self.bare_rate(engine, prompt)))
        report("tokens/s at 16 clients", [plain for plain, _, _ in rounds], ".0f")
        report("over the bare engine", [plain / bare for plain, _, bare in rounds])
        report("and without the generator's time", [net / bare for _, net, bare in rounds])
        with self.llama() as peer:
            other = self.generate_load(peer)[0]
        report("over one run of llama.cpp's server", [plain / other for plain, _, _ in rounds])

    def cache(self):
        def seconds(server, prompt):
            start = time.monotonic()
            server.http.post(
                "/v1/completions", json={"prompt": prompt, "max_tokens": 1}
            ).raise_for_status()
            return time.monotonic() - start

        with serving(MODEL, *FLAGS) as server:
            pairs = [[seconds(server, ids) for _ in "12"] for ids in map(fresh_ids, [1500] * 5)]
        report(
            "a prompt of 1,500 tokens: its first time over its second",
            [a / b for a, b in pairs],
            ".0f",
        )

    def gaps(self):
        ratios = []
        with serving(MODEL, *FLAGS, "--speculate=off") as server:
            for _ in range(5):
                body = {"prompt": fresh_ids(2000), "max_tokens": 1}
                long = threading.Thread(
                    target=server.http.post, args=["/v1/completions"], kwargs={"json": body}
                )
                own = {
                    "prompt": "Once",
                    "max_tokens": 4000,
                    "ignore_eos": True,
                    "stream": True,
                    "logprobs": 0,
                }
                times = []
                with server.http.stream("POST", "/v1/completions", json=own) as answer:
                    for _ in filter(None, answer.iter_lines()):
                        times.append(time.monotonic())
                        if len(times) == 50:
                            long.start()
                        if len(times) > 50 and not long.is_alive():
                            break
                gaps = [later - earlier for earlier, later in pairwise(times)]
                ratios.append(max(gaps[49:]) / median(gaps[:49]))
        report(
            "a stream's longest gap beside a prefill of 2,000, over its usual one", ratios, ".1f"
        )

    def scores(self):
        rows = [{"text": text, "choices": choices} for text, choices in CHOICES]
        (data := self.scratch / "rows.json").write_text(json.dumps(rows))
        (self.scratch / "task.yaml").write_text(json.dumps({
            "task": "own", "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(data)}},
            "test_split": "test", "output_type": "multiple_choice", "doc_to_text": "text",
            "doc_to_choice": "choices", "doc_to_target": 0, "metric_list": [{"metric": "acc"}],
        }))  # fmt: skip

        def evaluate(kind, arguments):
            command = [self.clients / "lm-eval", "--model", kind, "--model_args", arguments]
            command += ["--tasks=own", "--include_path", self.scratch, "--device=cpu"]
            command += ["--batch_size=2", "--log_samples", "--output_path", self.scratch / kind]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            (file,) = (self.scratch / kind).rglob("samples_*")
            lines = map(json.loads, file.read_text().splitlines())
            return [
                (float(score), best) for line in lines for score, best in line["filtered_resps"]
            ]

        with serving(MODEL, *FLAGS, "--dtype=f32") as server:
            address = f"base_url={server.address}/v1/completions"
            got = evaluate("local-completions", f"model=m,tokenizer={self.folder},{address}")
        want = evaluate("hf", f"pretrained={self.folder},dtype=float32")
        assert [best for _, best in got] == [best for _, best in want]
        errors = [abs(a - b) for (a, _), (b, _) in zip(got, want, strict=True)]
        report("lm-eval's log-likelihoods, less those from transformers", errors, ".1e")

    def speculation(self):
        prompts = {
            "rewriting a paragraph": f"{CORRECT}\n\n{PARAGRAPH}",
            "free text": "Write a short story about a lighthouse keeper.",
        }

        def rate(engine, prompt):
            request = engine.submit(prompt, max_new_tokens=80)
            count, (first, last) = len(request.wait().tokens), request.timing()
            return (count - 1) / (last - first)

        draft = self.scratch / "draft"
        kerf.compile(MODEL, draft, mesh={"tp": 1}, target="cpu", quantize="int4")
        for model, source, label in [(MODEL, "ngram", "n-grams"), (LARGER, str(draft), "a model")]:
            with (
                kerf.load(model, mesh={"tp": 2}, target="cpu", speculate=source) as drafting,
                kerf.load(model, mesh={"tp": 2}, target="cpu", speculate="off") as plain,
            ):
                for name, prompt in prompts.items():
                    ratios = [rate(drafting, prompt) / rate(plain, prompt) for _ in range(15)]
                    report(f"{name}, with drafts from {label} over without", ratios)


def main(clients, *parts):
    with tempfile.TemporaryDirectory() as scratch:
        contest = Contest(Path(clients), Path(scratch))
        for part in parts or ("load", "cache", "gaps", "scores", "speculation"):
            getattr(contest, part)()


if __name__ == "__main__":
    main(*sys.argv[1:])
