"""Starts `kerf serve` on a free port of loopback."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai


class Server:
    def __init__(self, process, log, address, key):
        self.process, self._log = process, log
        self.http = httpx.Client(base_url=address, timeout=120, trust_env=False)
        self.address = address
        self.client = openai.OpenAI(base_url=f"{address}/v1", api_key=key, max_retries=0)

    def log(self):
        return Path(self._log.name).read_text()

    def metric(self, name):
        return float(re.search(rf"^{name} (\S+)", self.http.get("/metrics").text, re.M)[1])

    def until(self, name, value):
        deadline = time.monotonic() + 60
        while self.metric(name) != value:
            assert time.monotonic() < deadline, f"{name} is {self.metric(name)}"
            time.sleep(0.02)


@contextmanager
def serving(model, *flags, launcher=(), key="none"):
    command = [*launcher, sys.executable, "-m", "kerf", "serve", model, "--port=0", *flags]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2] / "python")}
    with (
        tempfile.NamedTemporaryFile("w") as log,
        subprocess.Popen([*map(str, command), "--served-model-name=m"], stdin=subprocess.DEVNULL,
                         stdout=log, stderr=log, env=environment) as process,
    ):  # fmt: skip
        try:
            while not (
                found := re.search(r"at (http://\S+)/v1", text := Path(log.name).read_text())
            ):
                assert process.poll() is None, text
                time.sleep(0.05)
            yield Server(process, log, found[1], key)
        finally:
            process.terminate()
            try:
                process.wait(90)
            finally:
                process.kill()
