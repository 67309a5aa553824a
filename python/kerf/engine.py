"""Compiles a model, starts its ranks, and generates text."""

import os
import signal
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import c_void_p
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack, cast

from kerf import capi, generation_config, hub, native, sampling, text
from kerf.compiling import run_compiler
from kerf.errors import KerfError
from kerf.files import Snapshot, read_object, scratch_folder
from kerf.options import CompileOptions, Planning
from kerf.request import Request, StopWatcher
from kerf.sampling import Array, Ids, Sampling
from kerf.streaming import TextStream
from kerf.text import Prompt, Tokenizer


class Limits(TypedDict, total=False):
    """As kerf-run's options of the same names. `kv_memory` is in bytes.

    `max_requests` bounds those that have been submitted and have not finished.
    """

    threads: int
    max_context: int
    max_batch: int
    step_tokens: int
    kv_memory: int
    timeout_seconds: float
    max_requests: int


class LoadOptions(Planning, Limits, total=False):
    pass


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
            **limits,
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

    def submit(self, prompt: Prompt | Ids, **options: Unpack[RequestOptions]) -> Request:
        """Queues a string, a list of chat messages or token ids, and returns at once.

        Raises QueueFull if `max_requests` are open.
        """
        return self._submit([prompt], options)[0]

    def generate(self, prompts: Sequence[Prompt], **options: Unpack[RequestOptions]) -> list[str]:
        """The new text for each prompt, which is a string or a list of chat messages."""
        text.refuse_bytes(prompts)
        if isinstance(prompts, str) or any(isinstance(prompt, Mapping) for prompt in prompts):
            raise TypeError("generate takes a list of prompts; put a single one in a list")
        with self._running(prompts, options) as requests:
            for request in requests:
                request.wait()
            return ["".join(request.text()) for request in requests]

    def stream(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> Iterator[str]:
        """Yields the new text piece by piece. Closing the iterator cancels the request."""
        with self._running([prompt], options) as requests:
            yield from requests[0].text()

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

    def _new_stream(self, after: Sequence[int], stop: Sequence[str]) -> TextStream:
        return self.tokenizer.stream(after, stop)

    def _submit(self, prompts: Sequence[Prompt | Ids], given: Mapping[str, Any]) -> list[Request]:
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
        each = [
            sampling.request_options(ids, at, options, self._config)
            for at, (ids, _) in enumerate(encoded)
        ]
        batch, handles = (capi.RequestOptions * len(each))(*each), (c_void_p * len(each))()
        with self._lock:
            self._api.kerf_engine_submit(self._open_handle(), batch, len(each), handles)
        requests = [
            Request(handle, partial(self._new_stream, context, stop), has_stops=bool(stop))
            for handle, (_, context) in zip(handles, encoded, strict=True)
        ]
        if stop:
            self._watcher.watch(requests)
        return requests

    @contextmanager
    def _running(
        self, prompts: Sequence[Prompt | Ids], options: Mapping[str, Any]
    ) -> Iterator[list[Request]]:
        """For requests that the caller does not see, and so cannot ask why they ended."""
        requests = self._submit(prompts, options)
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


def load(
    model: str | os.PathLike[str],
    *,
    frontend: str = "auto",
    revision: str | None = None,
    weights: str | os.PathLike[str] | None = None,
    gpus: Sequence[int] = (),
    communicator: Any = None,
    **named: Unpack[LoadOptions],
) -> Engine:
    """Starts a hub model, a checkpoint's folder or a bundle.

    `revision` is a branch, tag or commit on the hub. The other options are kerf.compile's and
    kerf-run's. The target is by default CUDA where there are enough GPUs, else the CPU; a line on
    standard error says which. With one of mpi4py's communicators, its processes are the ranks.
    """
    limits = cast(
        Limits, {key: value for key, value in named.items() if key in Limits.__annotations__}
    )
    options = CompileOptions({key: value for key, value in named.items() if key not in limits})
    pins_weights = weights is not None and not hub.is_name(model)
    path = hub.resolve(model, with_weights=True, revision=None if pins_weights else revision)
    folder = None
    if weights is not None:
        folder = hub.resolve(
            weights, with_weights=True, revision=revision if pins_weights else None
        )
    if (path / "bundle.json").exists():
        if options.flags:
            raise KerfError(f"{path} is a compiled bundle, so {options.flags[0]} cannot apply")
        engine = Engine(path, weights=folder, gpus=gpus, communicator=communicator, **limits)
        options.target = engine.target
    else:
        options.choose_target(gpus)
        with scratch_folder() as scratch:
            bundle = scratch / path.resolve().name
            run_compiler(path, options, frontend, bundle)
            engine = Engine(bundle, weights=folder, gpus=gpus, communicator=communicator, **limits)
    if engine.rank == 0:
        options.announce(engine.ranks, engine.device)
    return engine
