"""Compiles a model, starts its ranks, and generates text."""

import json
import os
import signal
import sys
import tempfile
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import c_void_p
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol, Self, TypedDict, Unpack, cast

from kerf import hub, native
from kerf.errors import KerfError
from kerf.options import CompileOptions, Planning
from kerf.request import Request
from kerf.text import Prompt, Tokenizer, TokenizerFiles
from kerf.tools import compile_bundle


class Array(Protocol):
    """A NumPy array or a torch tensor."""

    def tolist(self) -> Any: ...


Ids = Sequence[int] | Array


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


class Sampling(TypedDict, total=False):
    """Greedy unless there is a temperature. Prompt i of a batch samples with `seed + i`."""

    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    seed: int
    ignore_eos: bool
    stop_tokens: Ids


def _request_options(prompt: Ids, index: int, given: Sampling) -> native.RequestOptions:
    if unknown := given.keys() - Sampling.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    given = cast(Sampling, {name: value for name, value in given.items() if value is not None})
    fields = {"max_new_tokens": 256, **given, "seed": given.get("seed", 0) + index}
    # In the C API, 0 would mean the default.
    for name in ("max_new_tokens", "top_p"):
        if fields.get(name) == 0:
            raise KerfError(f"{name} must be above 0")
    if not given.get("temperature") and (given.get("top_k") or given.get("top_p", 1) < 1):
        warnings.warn("top_k and top_p do nothing without a temperature", stacklevel=5)
    ids, stops = native.int_array(prompt), native.int_array(fields.pop("stop_tokens", ()))
    return native.RequestOptions(
        prompt=ids, prompt_length=len(ids), stop_tokens=stops, stop_token_count=len(stops), **fields
    )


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
        options = native.EngineOptions(
            weights=os.fsencode(weights) if weights else None,
            gpus=native.int_array(gpus),
            gpu_count=len(gpus),
            mpi_communicator=_address_of(communicator),
            **limits,
        )
        # Held while the handle is in use, so that no other thread destroys it then.
        self._lock = threading.Lock()
        self._api, self._handle, info = native.library(), c_void_p(), native.EngineInfo()
        self._api.kerf_engine_create(os.fsencode(bundle), options, self._handle)
        self._destroy = weakref.finalize(self, self._api.kerf_engine_destroy, self._handle)
        self._api.kerf_engine_get_info(self._handle, info)
        manifest = json.loads((bundle / "bundle.json").read_text("utf-8-sig"))
        self._files = TokenizerFiles((weights or bundle / manifest["weights"]).absolute())
        self.target: str = manifest["target"]
        try:
            self.plan: dict[str, object] = json.loads((bundle / "plan.json").read_text("utf-8"))
        except (OSError, ValueError) as error:
            self.close()
            raise KerfError(f"{bundle / 'plan.json'} cannot be read: {error}") from error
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
        return Tokenizer(self._files)

    def submit(
        self, prompt: Prompt | Ids, *, chat: bool | None = None, **sampling: Unpack[Sampling]
    ) -> Request:
        """Queues a string, a list of chat messages or token ids, and returns at once.

        Raises QueueFull if `max_requests` are open.
        """
        return self._submit([prompt], chat, sampling)[0]

    def generate(
        self, prompts: Sequence[Prompt], *, chat: bool | None = None, **sampling: Unpack[Sampling]
    ) -> list[str]:
        """The new text for each prompt, which is a string or a list of chat messages."""
        if isinstance(prompts, str) or any(isinstance(prompt, Mapping) for prompt in prompts):
            raise TypeError("generate takes a list of prompts; put a single one in a list")
        with self._running(prompts, chat, sampling) as requests:
            for request in requests:
                request.wait()
            return ["".join(request.text()) for request in requests]

    def stream(
        self, prompt: Prompt, *, chat: bool | None = None, **sampling: Unpack[Sampling]
    ) -> Iterator[str]:
        """Yields the new text piece by piece. Closing the iterator cancels the request."""
        with self._running([prompt], chat, sampling) as requests:
            yield from requests[0].text()

    def generate_ids(
        self, prompts: Sequence[Ids] | Array, **sampling: Unpack[Sampling]
    ) -> list[list[int]]:
        """The new token ids for each prompt, with the end token if there was one."""
        with self._running(cast(Sequence[Ids], prompts), None, sampling) as requests:
            return [request.wait().tokens for request in requests]

    def serve(self) -> None:
        """For MPI processes other than rank 0: works for that one until it closes its engine."""
        with self._lock, _ending_on_interrupt():
            self._api.kerf_engine_serve(self._open_handle())

    def _open_handle(self) -> c_void_p:
        if not self._destroy.alive:
            raise KerfError("the engine is closed")
        return self._handle

    def _encode(self, prompt: Prompt | Ids, chat: bool | None) -> tuple[Ids, list[int]]:
        """The prompt's ids, and the last that the new text continues: none for an answer."""
        if not _is_text(prompt):
            ids = native.int_array(prompt)[:]
            return ids, ids[-4:]
        text = cast(Prompt, prompt)
        ids = self.tokenizer.encode(text, chat)
        return ids, [] if self.tokenizer.is_chat(text, chat) else ids[-4:]

    def _decode(self, tokens: Iterable[int], after: Sequence[int]) -> Iterator[str]:
        return self.tokenizer.decode(tokens, after)

    def _submit(
        self, prompts: Sequence[Prompt | Ids], chat: bool | None, sampling: Sampling
    ) -> list[Request]:
        encoded = [self._encode(prompt, chat) for prompt in prompts]
        options = [_request_options(ids, index, sampling) for index, (ids, _) in enumerate(encoded)]
        batch = (native.RequestOptions * len(options))(*options)
        handles = (c_void_p * len(options))()
        with self._lock:
            self._api.kerf_engine_submit(self._open_handle(), batch, len(options), handles)
        return [
            Request(handle, partial(self._decode, after=context))
            for handle, (_, context) in zip(handles, encoded, strict=True)
        ]

    @contextmanager
    def _running(
        self, prompts: Sequence[Prompt | Ids], chat: bool | None, sampling: Sampling
    ) -> Iterator[list[Request]]:
        """For requests that the caller does not see, and so cannot ask why they ended."""
        requests = self._submit(prompts, chat, sampling)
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
    weights: str | os.PathLike[str] | None = None,
    gpus: Sequence[int] = (),
    communicator: Any = None,
    **named: Unpack[LoadOptions],
) -> Engine:
    """Starts a hub model, a checkpoint's folder or a bundle.

    The options are kerf-compile's and kerf-run's. The target is by default CUDA
    where there are enough GPUs, else the CPU; a line on standard error says which. With one of
    mpi4py's communicators, its processes are the ranks.
    """
    limits = cast(
        Limits, {key: value for key, value in named.items() if key in Limits.__annotations__}
    )
    options = CompileOptions({key: value for key, value in named.items() if key not in limits})
    path = hub.resolve(model, with_weights=True)
    folder = None if weights is None else hub.resolve(weights, with_weights=True)
    if (path / "bundle.json").exists():
        if options.flags:
            raise KerfError(f"{path} is a compiled bundle, so {options.flags[0]} cannot apply")
        engine = Engine(path, weights=folder, gpus=gpus, communicator=communicator, **limits)
        options.target = engine.target
    else:
        options.choose_target(gpus)
        with tempfile.TemporaryDirectory(prefix="kerf-") as scratch:
            bundle = Path(scratch, path.resolve().name)
            compile_bundle(path, options.flags, bundle)
            engine = Engine(bundle, weights=folder, gpus=gpus, communicator=communicator, **limits)
    if engine.rank == 0:
        options.announce(engine.ranks, engine.device)
    return engine
