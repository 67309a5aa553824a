"""A request that an engine is working on."""

import ctypes
import sys
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from kerf import capi, native, watching
from kerf.errors import KerfError
from kerf.streaming import TextStream

Reason = Literal["eos", "length", "context", "cancelled", "stop"]
# A failure is raised.
_REASONS: dict[int, Reason] = {
    capi.Finish.KERF_FINISH_EOS: "eos",
    capi.Finish.KERF_FINISH_LENGTH: "length",
    capi.Finish.KERF_FINISH_CONTEXT: "context",
    capi.Finish.KERF_FINISH_CANCELLED: "cancelled",
    capi.Finish.KERF_FINISH_STOP: "stop",
}
# Python handles Ctrl-C only between calls into the runtime.
_POLL_SECONDS = 0.2
_WATCH_SECONDS = 0.02


class State(NamedTuple):
    tokens: list[int]
    """All so far. With the reasons "eos" and "stop", the last is the one that ended it, or that
    completed the stop string."""
    reason: Reason | None
    """None while it runs."""


class Timing(NamedTuple):
    """In seconds since the request was submitted."""

    first_token: float
    last_token: float


class Logprob(NamedTuple):
    """The natural logarithm of a token's probability, before temperature, penalties and masks."""

    token: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens at its place, the highest first."""


class _Progress(NamedTuple):
    state: capi.RequestState
    """Its tokens may run on past a stop string."""
    length: int
    reason: Reason | None
    ends_with_end_token: bool


def _count_of(tokens: int | None) -> int:
    return sys.maxsize if tokens is None else min(max(tokens, 0), 1 << 31)


class Request:
    """Make one with `Engine.submit`. Any thread may use it, and dropping it cancels it.

    Each method but `cancel` raises KerfError if the request has failed.
    """

    def __init__(
        self,
        handle: int,
        options: capi.RequestOptions,
        new_stream: Callable[[], TextStream],
        has_stops: bool,
    ) -> None:
        self._api, self._handle, self._new_stream = native.library(), handle, new_stream
        # At exit, other threads may still be waiting for it.
        weakref.finalize(self, self._api.kerf_request_release, handle).atexit = False
        # It has read the first `_scanned` tokens, in search of a stop string.
        self._scanner = new_stream() if has_stops else None
        self._scanned = 0
        self._lock, self._identity = threading.Lock(), object()
        self._failure: KerfError | None = None
        self._top: int = options.top_logprobs
        self.prompt_tokens: int = options.prompt_length

    def poll(self) -> State:
        """Returns at once."""
        return self.wait(timeout=0)

    def wait(self, *, tokens: int | None = None, timeout: float | None = None) -> State:
        """Returns once it has finished or has so many tokens, or after `timeout` seconds."""
        now = self._wait(_count_of(tokens), timeout)
        return State(now.state.tokens[: now.length], now.reason)

    async def wait_async(self, *, tokens: int | None = None, timeout: float | None = None) -> State:
        """As `wait`, for asyncio. Cancelling it does not cancel the request."""
        now = await self._wait_async(_count_of(tokens), timeout)
        return State(now.state.tokens[: now.length], now.reason)

    def logprobs(self, start: int = 0) -> list[Logprob]:
        """So far, from number `start` on: those of the prompt's scored tokens, then of the new."""
        now, width = self._look(0, 0), 1 + self._top
        rows = now.state.logprob_rows - (now.state.token_count - now.length)
        pairs = [(p.token, p.logprob) for p in now.state.logprobs[start * width : rows * width]]
        return [
            Logprob(*pairs[at], dict(pairs[at + 1 : at + width]))
            for at in range(0, len(pairs), width)
        ]

    def cached_tokens(self) -> int:
        """The prompt's tokens that the prefix cache had; 0 before the request has started."""
        return int(self._look(0, 0).state.cached_tokens)

    def timing(self) -> Timing:
        """So far; 0 before the first token."""
        state = self._wait(0, 0).state
        return Timing(state.first_token_seconds, state.last_token_seconds)

    def cancel(self) -> None:
        """It ends after the step under way, and keeps the tokens that it has."""
        self._api.kerf_request_cancel(self._handle)

    def __iter__(self) -> Iterator[int]:
        """Yields each token as it comes."""
        return self._stream(with_end_token=True)

    def text(self) -> Iterator[str]:
        """Yields the text in pieces as it comes, without the token or string that ended it."""
        return self._new_stream().pieces(self._stream(with_end_token=False))

    def __aiter__(self) -> AsyncIterator[int]:
        return self._stream_async(with_end_token=True)

    async def text_async(self) -> AsyncIterator[str]:
        """As `text`, for asyncio."""
        stream = self._new_stream()
        async for token in self._stream_async(with_end_token=False):
            if not stream.stopped and (piece := stream.step(token)):
                yield piece
        if rest := stream.finish():
            yield rest

    def _allow(self, mask: "ctypes.Array[ctypes.c_uint32]") -> None:
        self._api.kerf_request_allow(self._handle, mask, len(mask))

    def _fail(self, error: KerfError) -> None:
        self._failure = KerfError(str(error), error.code)
        self.cancel()

    def _has_stop_string(self, state: capi.RequestState, end: int) -> bool:
        if self._scanner is None:
            return False
        with self._lock:
            while self._scanned < end and not self._scanner.stopped:
                self._scanner.step(state.tokens[self._scanned])
                self._scanned += 1
            return self._scanner.stopped and self._scanned <= end

    def _look(self, tokens: int, seconds: float) -> _Progress:
        state, failure = capi.RequestState(), None
        tokens = min(tokens, self._scanned + 1) if self._scanner else tokens
        try:
            self._api.kerf_request_wait(self._handle, tokens, seconds, state)
        except KerfError as error:
            failure = error
        reason = _REASONS.get(state.finish)
        has_end_token = reason in ("eos", "stop")
        # What the engine did after a stop string does not count, so timing cannot change a result.
        if self._has_stop_string(state, state.token_count - has_end_token):
            self.cancel()
            return _Progress(state, self._scanned, "stop", False)
        if failure := failure or self._failure:
            raise failure
        return _Progress(state, state.token_count, reason, has_end_token)

    def _wait(self, tokens: int, timeout: float | None) -> _Progress:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            left = max(deadline - time.monotonic(), 0)
            now = self._look(tokens, min(left, _POLL_SECONDS))
            if now.reason or now.length >= tokens or time.monotonic() >= deadline:
                return now

    async def _wait_async(self, tokens: int, timeout: float | None) -> _Progress:
        await watching.until(self._identity, self._handle, tokens, timeout)
        return self._look(0, 0)

    async def _stream_async(self, *, with_end_token: bool) -> AsyncIterator[int]:
        given, reason = 0, None
        while reason is None:
            state, count, reason, has_end_token = await self._wait_async(given + 1, None)
            end = count - (has_end_token and not with_end_token)
            for token in state.tokens[given:end]:
                yield token
            given = end

    def _stream(self, *, with_end_token: bool) -> Iterator[int]:
        given, reason = 0, None
        while reason is None:
            state, count, reason, has_end_token = self._wait(given + 1, None)
            end = count - (has_end_token and not with_end_token)
            yield from state.tokens[given:end]
            given = end


class StopWatcher:
    """Ends requests at their stop strings while nobody reads them.

    The engine's own thread cannot decode text, and would stall all requests to wait for Python.
    """

    def __init__(self) -> None:
        self._open: weakref.WeakSet[Request] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._is_running = False

    def watch(self, requests: Iterable[Request]) -> None:
        with self._lock:
            self._open.update(requests)
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="kerf-stop-strings", daemon=True).start()

    def _run(self) -> None:
        while True:
            start = time.monotonic()
            if not self._sweep():
                return
            # However long the queue is, this takes at most a tenth of the time.
            time.sleep(max(_WATCH_SECONDS, 9 * (time.monotonic() - start)))

    def _sweep(self) -> bool:
        with self._lock:
            requests = list(self._open)
            self._is_running = bool(requests)
        for request in requests:
            with suppress(KerfError):  # Its reader gets the error.
                if request._look(0, 0).reason is None:
                    continue
            with self._lock:
                self._open.discard(request)
        return bool(requests)
