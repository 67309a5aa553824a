"""The server's routes, and who may use them."""

import asyncio
import hmac
import ipaddress
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

import prometheus_client
from fastapi import FastAPI, Request, Response
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kerf.engine import Engine
from kerf.errors import KerfError
from kerf.serving import errors, protocol
from kerf.serving.chat import ChatJob
from kerf.serving.completions import CompletionJob
from kerf.serving.errors import ApiError
from kerf.serving.jobs import Job, encode
from kerf.serving.metrics import Metrics
from kerf.serving.replies import Reply, refusal

Body = TypeVar("Body", bound=protocol.Generation)

# With more streams, a chunk has more tokens. These are the seconds between chunks, by the most
# streams that they are for. On the CPU, sending one takes a core from the ranks.
_PERIODS = {
    "cpu": {2: 0.0, 4: 0.025, 8: 0.075, math.inf: 0.2},
    "cuda": {16: 0.0, math.inf: 0.05},
}


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Service:
    """With `is_private`, it listens on loopback, and so must not serve the web pages of others."""

    def __init__(
        self, engine: Engine, name: str, key: str | None, is_private: bool, max_body_size: int
    ) -> None:
        self._engine, self._name, self._key = engine, name, key
        self._is_private, self._max_body_size = is_private, max_body_size
        self._metrics, self._created = Metrics(engine), int(time.time())
        self._preparing = 0
        self._jobs: set[Job] = set()
        self.app = FastAPI(openapi_url=None)
        self.app.add_route("/health", self._health)
        self.app.add_route("/metrics", self._show_metrics)
        self.app.add_route("/v1/models", self._models)
        self.app.add_route("/v1/models/{name:path}", self._models)
        for path, kind, job in [
            ("/v1/chat/completions", protocol.Chat, ChatJob),
            ("/v1/completions", protocol.Completion, CompletionJob),
        ]:
            self.app.add_route(path, partial(self._generate, kind, job), ["POST"])
        for error in (ApiError, KerfError, HTTPException, ClientDisconnect, Exception):
            self.app.add_exception_handler(error, self._refuse)

    def cancel_all(self) -> None:
        """Each then ends with an error."""
        for job in self._jobs:
            job.cancel()

    async def _refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, KerfError):
            error = errors.of_engine(error)
        elif isinstance(error, HTTPException):
            error = ApiError(
                error.status_code, f"{error.detail}: {request.method} {request.url.path}"
            )
        elif isinstance(error, ClientDisconnect):
            error = ApiError(499, "the client went away")
        elif not isinstance(error, ApiError):
            error = ApiError(500, "an internal error, which the server has logged")
        self._metrics.answers.labels(error.status).inc()
        return refusal(error)

    async def _health(self, _: Request) -> Response:
        try:
            self._engine.stats()
        except KerfError as error:
            return refusal(ApiError(503, "a rank has failed", code=error.code))
        return Response()

    async def _show_metrics(self, _: Request) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    def _admit(self, request: Request) -> None:
        if self._key is not None:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(given.strip().encode("latin-1"), self._key.encode())
            if not (is_right and scheme.lower() == "bearer"):
                raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        elif self._is_private and (origin := request.headers.get("origin")):
            try:
                host = urlsplit(origin).hostname or ""
            except ValueError:
                host = ""
            if not is_loopback(host):
                raise ApiError(403, "a web page of another host needs a server with an API key")

    def _require_model(self, name: str | None) -> None:
        if name not in (None, self._name):
            reason = f"the model {name!r} does not exist; this server has {self._name!r}"
            raise ApiError(404, reason, "model", "model_not_found")

    async def _models(self, request: Request) -> Response:
        self._admit(request)
        self._require_model(name := request.path_params.get("name"))
        model = {"id": self._name, "object": "model", "created": self._created, "owned_by": "kerf"}
        model["max_model_len"] = self._engine.max_context
        listing: Any = model if name else {"object": "list", "data": [model]}
        return Response(encode(listing), media_type="application/json")

    async def _read(self, request: Request) -> bytearray:
        reason = f"the body has more than {self._max_body_size} bytes; see --max-body-size"
        if int(request.headers.get("content-length", 0)) > self._max_body_size:
            raise ApiError(413, reason)
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > self._max_body_size:
                raise ApiError(413, reason)
        return body

    async def _generate(
        self, kind: type[Body], new_job: Callable[[Engine, str, Body], Job], request: Request
    ) -> Response:
        self._admit(request)
        text = await self._read(request)
        if self._preparing + len(self._jobs) >= self._engine.max_requests:
            reason = f"the queue is full: {self._engine.max_requests} requests are open"
            raise ApiError(429, reason, code="queue_full")

        def prepare() -> Job:
            try:
                body = kind.model_validate_json(text.removeprefix(b"\xef\xbb\xbf"))
            except ValidationError as error:
                raise errors.of_body(error) from None
            self._require_model(body.model)
            return new_job(self._engine, self._name, body)

        self._preparing += 1
        try:
            job = await asyncio.to_thread(prepare)
        finally:
            self._preparing -= 1
        self._jobs.add(job)
        return Reply(job, self._pause, partial(self._end, job))

    def _pause(self) -> float:
        """All streams wake at once, so that the ranks are interrupted seldom."""
        periods = _PERIODS[self._engine.target].items()
        period = next(seconds for most, seconds in periods if len(self._jobs) <= most)
        return period and period - time.monotonic() % period

    def _end(self, job: Job, status: int) -> None:
        self._jobs.discard(job)
        self._metrics.answers.labels(status).inc()
        for choice in job.choices if status == 200 else []:
            self._metrics.observe(choice.request)
