"""Compiles a model, starts its ranks, and generates text."""

import json
import os
import sys
import tempfile
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import c_void_p
from functools import cached_property
from pathlib import Path
from typing import Self, TypedDict, Unpack

from kerf import hub, native
from kerf.errors import KerfError
from kerf.options import CompileOptions
from kerf.text import Prompt, Tokenizer
from kerf.tools import compile_bundle

# Python handles Ctrl-C only between calls into the runtime.
_POLL_SECONDS = 0.2


class Limits(TypedDict, total=False):
    """As kerf-run's options of the same names. `kv_memory` is in bytes."""

    threads: int
    max_context: int
    max_batch: int
    step_tokens: int
    kv_memory: int
    timeout_seconds: float


class Sampling(TypedDict, total=False):
    """Greedy unless there is a temperature. Prompt i of a batch samples with `seed + i`."""

    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    seed: int
    ignore_eos: bool


def _request_options(prompt: Sequence[int], index: int, given: Sampling) -> native.RequestOptions:
    if unknown := given.keys() - Sampling.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    fields = {"max_new_tokens": 256, **given, "seed": given.get("seed", 0) + index}
    # In the C API, 0 would mean the default.
    for name in ("max_new_tokens", "top_p"):
        if fields.get(name) == 0:
            raise KerfError(f"{name} must be above 0")
    if not given.get("temperature") and (given.get("top_k") or given.get("top_p", 1) < 1):
        warnings.warn("top_k and top_p do nothing without a temperature", stacklevel=5)
    ids = native.int_array(prompt)
    return native.RequestOptions(prompt=ids, prompt_length=len(ids), **fields)


class Engine:
    """A running bundle. Make one with `kerf.load`, and close it or use it in a `with`."""

    def __init__(
        self,
        bundle: Path,
        *,
        weights: Path | None = None,
        gpus: Sequence[int] = (),
        **limits: Unpack[Limits],
    ) -> None:
        if unknown := limits.keys() - Limits.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        options = native.EngineOptions(
            weights=os.fsencode(weights) if weights else None,
            gpus=native.int_array(gpus),
            gpu_count=len(gpus),
            **limits,
        )
        self._api, self._handle, info = native.library(), c_void_p(), native.EngineInfo()
        self._api.kerf_engine_create(os.fsencode(bundle), options, self._handle)
        self._destroy = weakref.finalize(self, self._api.kerf_engine_destroy, self._handle)
        self._api.kerf_engine_get_info(self._handle, info)
        manifest = json.loads((bundle / "bundle.json").read_text("utf-8-sig"))
        self._checkpoint: Path = weights or bundle / manifest["weights"]
        self.target: str = manifest["target"]
        self.plan: dict[str, object] = json.loads((bundle / "plan.json").read_text("utf-8"))
        self.device: str = info.device.decode()
        self.rank: int = info.rank
        self.ranks: int = info.ranks
        self.max_context: int = info.max_context

    def close(self) -> None:
        self._destroy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._checkpoint)

    def generate(
        self, prompts: Sequence[Prompt], *, chat: bool | None = None, **sampling: Unpack[Sampling]
    ) -> list[str]:
        """The new text for each prompt, which is a string or a list of chat messages."""
        if isinstance(prompts, str) or any(isinstance(prompt, Mapping) for prompt in prompts):
            raise TypeError("generate takes a list of prompts; put a single one in a list")
        encoded = [self._encode(prompt, chat) for prompt in prompts]
        with self._submit([ids for ids, _ in encoded], sampling) as requests:
            return [
                "".join(self.tokenizer.decode(self._read(request, streams=False), context))
                for request, (_, context) in zip(requests, encoded, strict=True)
            ]

    def stream(
        self, prompt: Prompt, *, chat: bool | None = None, **sampling: Unpack[Sampling]
    ) -> Iterator[str]:
        """Yields the new text piece by piece. Closing the iterator cancels the request."""
        ids, context = self._encode(prompt, chat)
        with self._submit([ids], sampling) as requests:
            yield from self.tokenizer.decode(self._read(requests[0], streams=True), context)

    def generate_ids(
        self, prompts: Sequence[Sequence[int]], **sampling: Unpack[Sampling]
    ) -> list[list[int]]:
        """The new token ids for each prompt, with the end token if there was one."""
        with self._submit(prompts, sampling) as requests:
            return [list(self._read(r, streams=False, with_eos=True)) for r in requests]

    def serve(self) -> None:
        """For MPI processes other than rank 0: works for that one until it closes its engine."""
        self._api.kerf_engine_serve(self._open_handle())

    def _open_handle(self) -> c_void_p:
        if not self._destroy.alive:
            raise KerfError("the engine is closed")
        return self._handle

    def _encode(self, prompt: Prompt, chat: bool | None) -> tuple[list[int], list[int]]:
        """The prompt's ids, and those that the new text continues: none for an answer."""
        ids = self.tokenizer.encode(prompt, chat)
        return ids, [] if self.tokenizer.is_chat(prompt, chat) else ids

    @contextmanager
    def _submit(self, prompts: Sequence[Sequence[int]], sampling: Sampling) -> Iterator[list[int]]:
        options = [_request_options(ids, index, sampling) for index, ids in enumerate(prompts)]
        batch = (native.RequestOptions * len(options))(*options)
        requests = (c_void_p * len(options))()
        try:
            self._api.kerf_engine_submit(self._open_handle(), batch, len(options), requests)
            yield list(requests)
        finally:
            for request in requests:
                self._api.kerf_request_release(request)

    def _read(self, request: int, *, streams: bool, with_eos: bool = False) -> Iterator[int]:
        state, given = native.RequestState(), 0
        while state.finish == native.RUNNING:
            wanted = given + 1 if streams else sys.maxsize
            self._api.kerf_request_wait(request, wanted, _POLL_SECONDS, state)
            end = state.token_count - (state.finish == native.FINISH_EOS and not with_eos)
            yield from state.tokens[given:end]
            given = end
        if state.finish == native.FINISH_CANCELLED:
            raise KerfError("the engine was closed before the request finished")
        if state.finish == native.FINISH_CONTEXT:
            warnings.warn(f"stopped at the context length of {self.max_context}", stacklevel=3)


def load(
    model: str | os.PathLike[str],
    *,
    mesh: Mapping[str, int] | None = None,
    target: str | None = None,
    dtype: str | None = None,
    min_local_size: int | None = None,
    simple_shard: bool = False,
    expert_parallel: bool = False,
    stages: Sequence[int] | None = None,
    sequence_parallel: bool = False,
    shard_weights: bool = False,
    overlap: bool = False,
    weights: str | os.PathLike[str] | None = None,
    gpus: Sequence[int] = (),
    **limits: Unpack[Limits],
) -> Engine:
    """Starts a hub model, a checkpoint's folder or a bundle.

    The first options are kerf-compile's, and the rest kerf-run's. The target is by default CUDA
    where there are enough GPUs, else the CPU; a line on standard error says which.
    """
    options = CompileOptions(
        mesh,
        target,
        dtype,
        min_local_size,
        simple_shard,
        expert_parallel,
        stages,
        sequence_parallel,
        shard_weights,
        overlap,
    )
    path = hub.resolve(model, with_weights=True)
    folder = None if weights is None else hub.resolve(weights, with_weights=True)
    if (path / "bundle.json").exists():
        if options.flags:
            raise KerfError(f"{path} is a compiled bundle, so {options.flags[0]} cannot apply")
        engine = Engine(path, weights=folder, gpus=gpus, **limits)
        options.target = engine.target
    else:
        options.choose_target(gpus)
        with tempfile.TemporaryDirectory(prefix="kerf-") as scratch:
            bundle = Path(scratch, path.resolve().name)
            compile_bundle(path, options.flags, bundle)
            engine = Engine(bundle, weights=folder, gpus=gpus, **limits)
    if engine.rank == 0:
        options.announce(engine.ranks, engine.device)
    return engine
