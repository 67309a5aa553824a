"""Sends a job's answer, whole or as server-sent events, until the client goes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kerf.errors import KerfError
from kerf.serving import errors
from kerf.serving.choices import Piece
from kerf.serving.jobs import Job, encode

# How often the text of an answer that is not streamed is searched for its stop strings.
_SEARCH_SECONDS = 0.05
# To spell more would hold up the event loop.
_MANY_LOGPROBS = 32


def refusal(error: errors.ApiError) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return Response(encode(error.body), error.status, headers, "application/json")


async def _merged(sources: Sequence[AsyncIterator[Piece]]) -> AsyncIterator[Piece]:
    if len(sources) == 1:
        async for piece in sources[0]:
            yield piece
        return
    pending = {asyncio.ensure_future(anext(source)): source for source in sources}
    try:
        while pending:
            done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                source, piece = pending.pop(task), task.result()
                if not piece.finish_reason:
                    pending[asyncio.ensure_future(anext(source))] = source
                yield piece
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)


class Reply(Response):
    """`pause` is the least time between a stream's chunks. `on_end` gets the status, which is 499
    if the client went away."""

    def __init__(self, job: Job, pause: Callable[[], float], on_end: Callable[[int], None]) -> None:
        super().__init__()
        self._job, self._pause, self._on_end = job, pause, on_end
        self._status = 499

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.ensure_future(
            self._stream(send) if self._job.body.stream else self._whole(scope, receive, send)
        )
        # The body has been read, so the next message is that of a disconnect.
        gone = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            gone.cancel()
            self._job.cancel()
            self._on_end(self._status)

    def _failure(self, error: KerfError | errors.ApiError) -> errors.ApiError:
        failure = errors.of_engine(error) if isinstance(error, KerfError) else error
        self._status = failure.status
        return failure

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self._job
        pieces = [Piece(choice.index) for choice in job.choices]
        pause = _SEARCH_SECONDS if job.stop else None

        def render() -> bytes:
            choices = [job.whole(piece) for piece in pieces]
            return encode(job.answer(choices, has_usage=True))

        try:
            async for piece in _merged([choice.pieces(lambda: pause) for choice in job.choices]):
                pieces[piece.index].extend(piece)
            is_large = sum(len(piece.logprobs) for piece in pieces) > _MANY_LOGPROBS
            body = await asyncio.to_thread(render) if is_large else render()
            response = Response(body, media_type="application/json")
            self._status = 200
        except (KerfError, errors.ApiError) as error:
            response = refusal(self._failure(error))
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        job, options = self._job, self._job.body.stream_options
        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})

        def events(*values: object) -> bytes:
            return b"".join(b"data: %s\n\n" % encode(value) for value in values)

        def render(piece: Piece) -> bytes:
            has_usage = options.include_usage and options.continuous_usage_stats
            return events(job.answer([job.part(piece)], has_usage=has_usage))

        try:
            async for piece in _merged([choice.pieces(self._pause) for choice in job.choices]):
                is_large = len(piece.logprobs) > _MANY_LOGPROBS
                body = await asyncio.to_thread(render, piece) if is_large else render(piece)
                await send({"type": "http.response.body", "body": body, "more_body": True})
            last = events(job.answer([], has_usage=True)) if options.include_usage else b""
            self._status = 200
        except (KerfError, errors.ApiError) as error:
            last = events(self._failure(error).body)
        await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})
