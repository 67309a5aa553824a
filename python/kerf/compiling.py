"""`kerf.compile`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from kerf.files import read_object, scratch_folder
from kerf.frontends import compiler_input, resolve
from kerf.options import CompileOptions, Planning
from kerf.tools import run_tool


def run_compiler(
    model: Path, options: CompileOptions, frontend: str, bundle: Path | None,
    flags: Sequence[str | Path] = (), weights: Path | None = None,
) -> None:  # fmt: skip
    own = [flag for flag in options.flags if not flag.startswith("--dtype=")]
    own += ["-o", str(bundle)] if bundle else []
    with compiler_input(
        model, frontend, options.dtype, weights, makes_bundle=bool(bundle)
    ) as given:
        run_tool("kerf-compile", [*given, *own, *flags])


def compile(
    model: str | os.PathLike[str],
    bundle: str | os.PathLike[str] | None = None,
    *,
    frontend: str = "auto",
    revision: str | None = None,
    weights: str | os.PathLike[str] | None = None,
    pack: bool = False,
    verify: bool = True,
    choice_json: str | os.PathLike[str] | None = None,
    **planning: Unpack[Planning],
) -> dict[str, Any]:
    """Shards and verifies a model, writes `bundle` if that is given, and returns the plan.

    `model` is a name on the hub, a folder, a config or model IR. The options are kerf-compile's,
    with its defaults. `frontend` is "importer", "export", or "auto" for an importer if one can.
    """
    options = CompileOptions(planning)
    destination, stored = (
        None if own is None else Path(own).absolute() for own in (bundle, weights)
    )
    path = resolve(os.fspath(model), stored, revision, makes_bundle=bundle is not None)
    flags = ["--pack"] * pack + ["--no-verify"] * (not verify)
    flags += [f"--choice-json={os.fspath(choice_json)}"] if choice_json else []
    with scratch_folder() as scratch:
        flags.append(f"--plan-json={scratch / 'plan.json'}")
        run_compiler(path, options, frontend, destination, flags, stored)
        return read_object(scratch / "plan.json")
