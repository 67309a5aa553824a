"""One of an answer's samples: from the engine's tokens to pieces of text."""

from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass, field

from kerf.request import Logprob, Request
from kerf.serving.errors import ApiError
from kerf.serving.parsing import Found, Parser
from kerf.streaming import TextStream

_STOPS = ("eos", "stop")
# To decode more would hold up the event loop.
_MOST_AT_ONCE = 512


@dataclass
class Piece:
    index: int
    found: list[Found] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: str | None = None

    def extend(self, later: "Piece") -> None:
        self.found += later.found
        self.logprobs += later.logprobs
        self.finish_reason = later.finish_reason


@dataclass
class Choice:
    index: int
    request: Request
    stream: TextStream
    parser: Parser
    hidden: Collection[int] = ()
    """Tokens that have no text."""
    has_logprobs: bool = False
    scored: int = 0
    """The prompt's tokens that have log-probabilities."""
    most: int | None = None
    """The tokens to keep, if not all."""
    tokens: int = 0
    """Those that it has given out."""

    async def pieces(self, pause: Callable[[], float | None]) -> AsyncIterator[Piece]:
        """Between pieces, it waits for the end as long as `pause` says; None is for ever."""
        given_logprobs = 0
        while True:
            state, count, reason, has_end_token = await self.request._wait_async(
                self.tokens + 1, None
            )
            if reason == "cancelled":
                raise ApiError(503, "the server is shutting down")
            count = count if self.most is None else min(count, self.most)
            is_behind = count > self.tokens + _MOST_AT_ONCE
            if is_behind:
                count, reason, has_end_token = self.tokens + _MOST_AT_ONCE, None, False
            texts = []
            for token in state.tokens[self.tokens : count]:
                self.tokens += 1
                if token not in self.hidden and not (has_end_token and self.tokens == count):
                    texts.append(self.stream.step(token))
                if self.stream.stopped:
                    self.request.cancel()
                    break
            piece = Piece(self.index)
            if self.has_logprobs:
                end = self.scored + self.tokens
                piece.logprobs = self.request.logprobs(given_logprobs)[: end - given_logprobs]
                given_logprobs = end
            if reason or self.stream.stopped:
                texts.append(self.stream.finish())
                stopped = self.stream.stopped or (reason in _STOPS and self.most is None)
                piece.finish_reason = "stop" if stopped else "length"
            piece.found = [one for text in texts for one in self.parser.feed(text)]
            if piece.finish_reason:
                piece.found += self.parser.finish()
                yield piece
                return
            if piece.found or piece.logprobs:
                yield piece
            if not is_behind and (seconds := pause()) != 0:
                await self.request._wait_async(1 << 31, seconds)
