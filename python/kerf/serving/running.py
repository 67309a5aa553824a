"""The server's life: its address, its start, and its end by a signal or a failed rank."""

import asyncio
import math
import os
import signal
import socket
import sys
import time
from typing import Any

import uvicorn

from kerf.engine import Engine
from kerf.errors import KerfError
from kerf.loading import load
from kerf.serving.app import Service, is_loopback

_CHECK_SECONDS = 0.25
# For clients to read their last errors.
_GRACE_SECONDS = 5


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    if not 0 <= port < 1 << 16:
        raise KerfError(f"the port must be from 0 to 65535, not {port}")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise KerfError(f"{host!r} is no address: {error}") from error
    family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    return family, address


async def _watch(server: uvicorn.Server, service: Service, engine: Engine, drain: float) -> None:
    deadline = math.inf
    while True:
        await asyncio.sleep(_CHECK_SECONDS)
        try:
            engine.stats()
        except KerfError:
            server.should_exit = True
        if server.should_exit:
            deadline = min(deadline, time.monotonic() + drain)
        if time.monotonic() >= deadline:
            service.cancel_all()


def serve(
    model: str,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    no_api_key: bool = False,
    name: str | None = None,
    max_requests: int = 1024,
    max_body_size: int | None = None,
    drain_seconds: float = 60,
    **loading: Any,
) -> None:
    """Returns after SIGTERM or SIGINT, and raises if a rank has failed."""
    if no_api_key and api_key is not None:
        raise KerfError("--api-key and --no-api-key exclude each other")
    key = os.environ.get("KERF_API_KEY") if api_key is None and not no_api_key else api_key
    if key is not None and not (key := key.strip()):
        raise KerfError("the API key is empty")
    if not 0 <= drain_seconds < math.inf:
        raise KerfError(f"--drain-seconds must be 0 or more, not {drain_seconds}")
    family, address = _resolve(host, port)
    is_private = is_loopback(address[0])
    if not (is_private or key or no_api_key):
        raise KerfError(
            f"other machines may reach {host}, so it needs --api-key or KERF_API_KEY; to let "
            "anyone in, pass --no-api-key"
        )
    with load(model, max_requests=max_requests, **loading) as engine:
        if engine.rank != 0:
            # A launcher sends it to all, and rank 0 needs the others while it drains.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            engine.serve()
            return
        engine.tokenizer.encode("", False)  # It loads now, and not in the first request.
        try:
            listener = socket.create_server(address, family=family, backlog=2048)
        except OSError as error:
            reason = os.strerror(error.errno or 0)
            raise KerfError(f"cannot listen on {host}, port {port}: {reason}") from error
        size = max_body_size or (1 << 20) + 64 * engine.max_context
        service = Service(engine, name or model, key, is_private, size)
        config = uvicorn.Config(
            service.app,
            log_level="warning",
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=math.ceil(drain_seconds) + _GRACE_SECONDS,
        )
        server = uvicorn.Server(config)
        # uvicorn raises the signal again once it has drained, and the engine has yet to close.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        shown = f"[{address[0]}]" if family == socket.AF_INET6 else address[0]
        url = f"http://{shown}:{listener.getsockname()[1]}/v1"
        print(f"kerf: serving {name or model} at {url}", file=sys.stderr, flush=True)

        async def run() -> None:
            watching = asyncio.ensure_future(_watch(server, service, engine, drain_seconds))
            await server.serve([listener])
            watching.cancel()

        with listener, asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
            runner.run(run())
        engine.stats()
