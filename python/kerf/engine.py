"""A running bundle, which generates and scores text."""

import asyncio
import os
import signal
import sys
import threading
import warnings
import weakref
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from ctypes import c_void_p
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypedDict, Unpack, cast

from kerf import capi, generation_config, hub, native, sampling, text
from kerf.errors import KerfError
from kerf.files import Snapshot, read_object
from kerf.request import Logprob, Request, StopWatcher
from kerf.sampling import Array, Ids, Sampling
from kerf.streaming import TextStream
from kerf.text import Prompt, Tokenizer

if TYPE_CHECKING:
    from kerf.constraints import Constraints


class Limits(TypedDict, total=False):
    """As kerf-run's options of the same names. `kv_memory` is in bytes.

    `max_requests` bounds those that have been submitted and have not finished. `speculate` is
    "ngram", "off" or a draft model.
    """

    threads: int
    max_context: int
    max_batch: int
    step_tokens: int
    kv_memory: int
    timeout_seconds: float
    max_requests: int
    prefix_cache: bool | None
    timed_chunks: bool | None
    speculate: str | os.PathLike[str] | None


class Stats(NamedTuple):
    """As kerf_engine_stats."""

    waiting_requests: int
    running_requests: int
    held_tokens: int
    kept_tokens: int
    steps: int
    prompt_tokens: int
    cached_prompt_tokens: int
    generated_tokens: int
    preemptions: int
    draft_tokens: int
    accepted_draft_tokens: int


class Chat(TypedDict, total=False):
    """`chat=False` takes a string as it is. The others go to the model's chat template."""

    chat: bool | None
    tools: Sequence[Any] | None
    chat_template_kwargs: Mapping[str, Any] | None


class RequestOptions(Sampling, Chat, total=False):
    pass


def _address_of(communicator: Any) -> int | None:
    if communicator is None:
        return None
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(communicator, mpi.Comm):
        raise TypeError("communicator is one of mpi4py's")
    return int(mpi._addressof(communicator))


def draft_of(limits: Mapping[str, Any]) -> str | os.PathLike[str] | None:
    speculate: str | os.PathLike[str] | None = limits.get("speculate")
    return None if speculate in ("ngram", "off") else speculate


def _fields_of(limits: Mapping[str, Any]) -> dict[str, Any]:
    """For kerf_engine_options."""
    fields, draft = dict(limits), draft_of(limits)
    speculate = fields.pop("speculate", None)
    fields["speculation"] = None if speculate is None else speculate != "off"
    for name in ("prefix_cache", "timed_chunks", "speculation"):
        if (is_on := fields.pop(name, None)) is not None:
            fields[name] = capi.Choice.KERF_ON if is_on else capi.Choice.KERF_OFF
    return fields | {"draft_bundle": os.fsencode(draft) if draft else None}


@contextmanager
def _ending_on_interrupt() -> Iterator[None]:
    """For a call that Python cannot interrupt: Ctrl-C ends the process, and is not put off."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _is_text(prompt: Prompt | Ids) -> bool:
    return isinstance(prompt, str) or (
        isinstance(prompt, Sequence) and any(isinstance(item, Mapping) for item in prompt)
    )


def _require_list(method: str, prompts: Sequence[Any]) -> None:
    text.refuse_bytes(prompts)
    if isinstance(prompts, str) or any(isinstance(prompt, Mapping) for prompt in prompts):
        raise TypeError(f"{method} takes a list of prompts; put a single one in a list")


class Engine:
    """A running bundle. Make one with `kerf.load`, and close it or use it in a `with`.

    Any thread may call it, and all requests share its steps.
    """

    def __init__(
        self,
        bundle: Path,
        *,
        weights: Path | None = None,
        gpus: Sequence[int] = (),
        communicator: Any = None,
        **limits: Unpack[Limits],
    ) -> None:
        if unknown := limits.keys() - Limits.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        options = capi.EngineOptions(
            weights=os.fsencode(weights) if weights else None,
            gpus=native.int_array(gpus),
            gpu_count=len(gpus),
            mpi_communicator=_address_of(communicator),
            **_fields_of(limits),
        )
        # Held while the handle is in use, so that no other thread destroys it then.
        self._lock = threading.Lock()
        self._api, self._handle, info = native.library(), c_void_p(), capi.EngineInfo()
        self._api.kerf_engine_create(os.fsencode(bundle), options, self._handle)
        self._destroy = weakref.finalize(self, self._api.kerf_engine_destroy, self._handle)
        self._api.kerf_engine_get_info(self._handle, info)
        try:
            manifest = read_object(bundle / "bundle.json")
            self.plan: dict[str, object] = read_object(bundle / "plan.json")
            folder = (weights or bundle / (manifest["weights"] or "")).absolute()
            files = Snapshot(folder, [*text.FILES, *generation_config.FILES])
            if manifest.get("packed") and not weights:
                files.refuse_changes(manifest["packed"]["copies"])
            self._config = generation_config.GenerationConfig(
                files, info.vocab_size, manifest["eos_tokens"]
            )
        except KerfError:
            self.close()
            raise
        name = hub.name_of(folder) if weights else manifest.get("source", {}).get("repository")
        self._new_tokenizer = partial(Tokenizer, files, name, info.vocab_size)
        self._watcher = StopWatcher()
        self.target: str = manifest["target"]
        self.device: str = info.device.decode()
        self.rank: int = info.rank
        self.ranks: int = info.ranks
        self.max_context: int = info.max_context
        self.max_requests: int = info.max_requests
        self.vocab_size: int = info.vocab_size
        self.kv_tokens: int = info.kv_tokens
        self._end_tokens: list[int] = manifest["eos_tokens"]

    def close(self) -> None:
        """Cancels the requests that have not finished."""
        with self._lock:
            self._destroy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self._new_tokenizer()

    @cached_property
    def _constraints(self) -> "Constraints":
        from kerf.constraints import Constraints

        return Constraints(self.tokenizer._backend, self.vocab_size, self._end_tokens)

    def stats(self) -> Stats:
        """As of the last step. It raises KerfError if a rank has failed."""
        stats = capi.EngineStats()
        with self._lock:
            self._api.kerf_engine_get_stats(self._open_handle(), stats)
        return Stats(*(getattr(stats, name) for name in Stats._fields))

    def submit(self, prompt: Prompt | Ids, **options: Unpack[RequestOptions]) -> Request:
        """Queues a string, a list of chat messages or token ids, and returns at once.

        Raises QueueFull if `max_requests` are open.
        """
        return self._submit([prompt], options)[0]

    def submit_all(
        self, prompts: Sequence[Prompt | Ids], *, n: int = 1, **options: Unpack[RequestOptions]
    ) -> list[Request]:
        """Queues `n` samples of each prompt in turn, which share its pages; or raises and queues
        none."""
        _require_list("submit_all", prompts)
        if n < 1:
            raise KerfError(f"n must be at least 1, not {n}")
        return self._submit(prompts, options, n)

    def generate(self, prompts: Sequence[Prompt], **options: Unpack[RequestOptions]) -> list[str]:
        """The new text for each prompt, which is a string or a list of chat messages."""
        _require_list("generate", prompts)
        with self._running(prompts, options) as requests:
            for request in requests:
                request.wait()
            return ["".join(request.text()) for request in requests]

    def stream(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> Iterator[str]:
        """Yields the new text piece by piece. Closing the iterator cancels the request."""
        with self._running([prompt], options) as requests:
            yield from requests[0].text()

    async def generate_async(
        self, prompts: Sequence[Prompt], **options: Unpack[RequestOptions]
    ) -> list[str]:
        """As `generate`, for asyncio. Cancelling it cancels the requests."""
        _require_list("generate_async", prompts)
        with self._owning(await asyncio.to_thread(self._submit, prompts, options)) as requests:
            for request in requests:
                await request.wait_async()
            return ["".join(request.text()) for request in requests]

    async def stream_async(
        self, prompt: Prompt, **options: Unpack[RequestOptions]
    ) -> AsyncIterator[str]:
        """As `stream`, for asyncio."""
        with self._owning(await asyncio.to_thread(self._submit, [prompt], options)) as requests:
            async for piece in requests[0].text_async():
                yield piece

    def score(
        self,
        prompts: Sequence[Prompt | Ids],
        continuations: Sequence[str | Ids] | None = None,
        *,
        top_logprobs: int = 0,
        cache_salt: str = "",
    ) -> list[list[Logprob]]:
        """The log-probability of each token of each prompt's continuation, or without those, of
        each prompt's own tokens after the first. A string gets no chat template."""
        for given in (prompts, continuations or []):
            _require_list("score", given)
        if continuations is not None and len(continuations) != len(prompts):
            raise KerfError(f"{len(prompts)} prompt(s) have {len(continuations)} continuation(s)")
        options = {"max_new_tokens": 1, "top_logprobs": top_logprobs, "cache_salt": cache_salt}
        with ExitStack() as stack:
            requests = []
            for index, prompt in enumerate(prompts):
                ids, _ = self._encode(prompt, {"chat": False})
                start, more = (1, ()) if continuations is None else (len(ids), continuations[index])
                if not ids:
                    raise KerfError("a prompt is empty; it needs at least one token")
                if isinstance(more, str):
                    more = self.tokenizer.encode(more, False, add_special_tokens=False)
                whole = [*ids, *native.int_array(more)]
                requests += stack.enter_context(
                    self._running([whole], options | {"score_from": start})
                )
            for request in requests:
                request.wait()
            return [request.logprobs()[:-1] for request in requests]

    def generate_ids(
        self, prompts: Sequence[Ids] | Array, **options: Unpack[Sampling]
    ) -> list[list[int]]:
        """The new token ids for each prompt, with the end token if there was one."""
        with self._running(cast(Sequence[Ids], prompts), options) as requests:
            return [request.wait().tokens for request in requests]

    def serve(self) -> None:
        """For MPI processes other than rank 0: works for that one until it closes its engine."""
        with self._lock, _ending_on_interrupt():
            self._api.kerf_engine_serve(self._open_handle())

    def _open_handle(self) -> c_void_p:
        if not self._destroy.alive:
            raise KerfError("the engine is closed")
        return self._handle

    def _encode(self, prompt: Prompt | Ids, how: Chat) -> tuple[list[int], list[int]]:
        """The prompt's ids, and those that the new text continues: none for an answer."""
        if _is_text(prompt):
            ids = self.tokenizer.encode(cast(Prompt, prompt), **how)
            return ids, [] if self.tokenizer.is_chat(cast(Prompt, prompt), how.get("chat")) else ids
        if how.get("tools") or how.get("chat_template_kwargs"):
            raise KerfError("tools and chat_template_kwargs cannot apply to token ids")
        ids = native.int_array(prompt)[:]
        return ids, ids

    def _new_stream(self, after: Sequence[int], options: Sampling) -> TextStream:
        return self.tokenizer.stream(
            after, options["stop"], min_new_tokens=options["min_new_tokens"]
        )

    def _submit(
        self, prompts: Sequence[Prompt | Ids], given: Mapping[str, Any], n: int = 1
    ) -> list[Request]:
        how = cast(Chat, {key: given[key] for key in given.keys() & Chat.__annotations__.keys()})
        rest = {key: given[key] for key in given.keys() - how.keys()}
        options = sampling.combine(self._config.defaults, rest)
        if stop := options["stop"]:
            # Decoded text has no special tokens, so they are found by their ids.
            special = self.tokenizer.special_ids
            options["stop_tokens"] = [
                *native.int_array(options.get("stop_tokens", ())),
                *(special[each] for each in stop if each in special),
            ]
        encoded = [self._encode(prompt, how) for prompt in prompts]
        schema = options.get("json_schema")
        constraints = None if schema is None else self._constraints
        matcher = None if schema is None else self._constraints.compile(schema)
        firsts = [
            sampling.request_options(ids, at * n, options, self._config)
            for at, (ids, _) in enumerate(encoded)
        ]
        each = [sampling.resampled(firsts[at // n], at, options) for at in range(len(firsts) * n)]
        batch, handles = (capi.RequestOptions * len(each))(*each), (c_void_p * len(each))()
        with self._lock:
            self._api.kerf_engine_submit(self._open_handle(), batch, len(each), handles)
        requests = [
            Request(
                handle,
                each[at],
                partial(self._new_stream, encoded[at // n][1], options),
                bool(stop),
            )
            for at, handle in enumerate(handles)
        ]
        if stop:
            self._watcher.watch(requests)
        if constraints and matcher:
            for request in requests:
                constraints.guide(request, matcher)
        return requests

    def _running(
        self, prompts: Sequence[Prompt | Ids], options: Mapping[str, Any]
    ) -> AbstractContextManager[list[Request]]:
        return self._owning(self._submit(prompts, options))

    @contextmanager
    def _owning(self, requests: list[Request]) -> Iterator[list[Request]]:
        """For requests that the caller does not see, and so cannot ask why they ended."""
        try:
            yield requests
        finally:
            for request in requests:
                request.cancel()
        reasons = {request.poll().reason for request in requests}
        if "cancelled" in reasons:
            raise KerfError("the engine was closed before the request finished")
        if "context" in reasons:
            warnings.warn(f"stopped at the context length of {self.max_context}", stacklevel=4)
