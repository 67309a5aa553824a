"""A request that an engine is working on."""

import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

from kerf import native

Reason = Literal["eos", "length", "context", "cancelled", "stop"]
# By kerf_finish. A failure is raised.
_REASONS: dict[int, Reason] = {1: "eos", 2: "length", 3: "context", 4: "cancelled", 6: "stop"}
# Python handles Ctrl-C only between calls into the runtime.
_POLL_SECONDS = 0.2


class State(NamedTuple):
    tokens: list[int]
    """All so far. With the reasons "eos" and "stop", the last is the one that ended it."""
    reason: Reason | None
    """None while it runs."""


class Timing(NamedTuple):
    """In seconds since the request was submitted."""

    first_token: float
    last_token: float


class Request:
    """Make one with `Engine.submit`. Any thread may use it, and dropping it cancels it.

    Each method but `cancel` raises KerfError if the request has failed.
    """

    def __init__(self, handle: int, decode: Callable[[Iterable[int]], Iterator[str]]) -> None:
        self._api, self._handle, self._decode = native.library(), handle, decode
        # At exit, other threads may still be waiting for it.
        weakref.finalize(self, self._api.kerf_request_release, handle).atexit = False

    def poll(self) -> State:
        """Returns at once."""
        return self.wait(timeout=0)

    def wait(self, *, tokens: int | None = None, timeout: float | None = None) -> State:
        """Returns once it has finished or has so many tokens, or after `timeout` seconds."""
        state = self._wait(sys.maxsize if tokens is None else max(tokens, 0), timeout)
        return State(state.tokens[: state.token_count], _REASONS.get(state.finish))

    def timing(self) -> Timing:
        """So far; 0 before the first token."""
        state = self._wait(0, 0)
        return Timing(state.first_token_seconds, state.last_token_seconds)

    def cancel(self) -> None:
        """It ends after the step under way, and keeps the tokens that it has."""
        self._api.kerf_request_cancel(self._handle)

    def __iter__(self) -> Iterator[int]:
        """Yields each token as it comes."""
        return self._stream(with_last=True)

    def text(self) -> Iterator[str]:
        """Yields the text in pieces as it comes, without the token that ended it."""
        return self._decode(self._stream(with_last=False))

    def _wait(self, tokens: int, timeout: float | None) -> native.RequestState:
        state = native.RequestState()
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            left = max(deadline - time.monotonic(), 0)
            self._api.kerf_request_wait(self._handle, tokens, min(left, _POLL_SECONDS), state)
            if state.finish or state.token_count >= tokens or left <= _POLL_SECONDS:
                return state

    def _stream(self, *, with_last: bool) -> Iterator[int]:
        given, reason = 0, None
        while reason is None:
            state = self._wait(given + 1, None)
            reason = _REASONS.get(state.finish)
            end = state.token_count - (reason in ("eos", "stop") and not with_last)
            yield from state.tokens[given:end]
            given = end
