"""From a model's name to a running engine."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Unpack, cast

from kerf import hub
from kerf.compiling import run_compiler
from kerf.engine import Engine, Limits, draft_of
from kerf.errors import KerfError
from kerf.files import read_object, scratch_folder
from kerf.options import CompileOptions, Planning


class LoadOptions(Planning, Limits, total=False):
    pass


def _compiled(model: Path, options: CompileOptions, frontend: str, stack: ExitStack) -> Path:
    bundle = stack.enter_context(scratch_folder()) / model.resolve().name
    run_compiler(model, options, frontend, bundle)
    return bundle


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
    with ExitStack() as stack:
        if (path / "bundle.json").exists():
            if options.flags:
                raise KerfError(f"{path} is a compiled bundle, so {options.flags[0]} cannot apply")
            options.target = read_object(path / "bundle.json").get("target")
        else:
            options.choose_target(gpus)
            path = _compiled(path, options, frontend, stack)
        if draft := draft_of(limits):
            small = hub.resolve(draft, with_weights=True, revision=None)
            if not (small / "bundle.json").exists():
                small = _compiled(small, CompileOptions({"target": options.target}), "auto", stack)
            limits["speculate"] = small
        engine = Engine(path, weights=folder, gpus=gpus, communicator=communicator, **limits)
    if engine.rank == 0:
        options.announce(engine.ranks, engine.device)
    return engine
