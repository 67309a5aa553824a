"""Finds the compiled parts of Kerf, and runs its commands."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from kerf.errors import KerfError


def bin_folder() -> Path:
    """$KERF_BIN, else the build of the checkout that holds this package, else from the PATH."""
    if chosen := os.environ.get("KERF_BIN"):
        return Path(chosen).resolve()
    built = Path(__file__).resolve().parents[2] / "build" / "bin"
    if (built / "kerf-run").exists():
        return built
    if found := shutil.which("kerf-run"):
        return Path(found).resolve().parent
    raise KerfError("Kerf's commands were not found; run 'make', or set KERF_BIN to their folder")


def find_tool(name: str) -> Path:
    path = bin_folder() / name
    if not path.exists():
        raise KerfError(f"{path} does not exist; run 'make', or set KERF_BIN to its folder")
    return path


def run_tool(
    name: str, arguments: Sequence[str | Path], text: str = "", *, remarks: bool = True
) -> str:
    """Returns what it prints, given `text` as its input."""
    done = subprocess.run(
        [find_tool(name), *arguments],
        input=text,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if done.returncode != 0:
        errors = done.stderr[max(done.stderr.find(f"{name}: error: "), 0) :]
        message = errors.replace(f"{name}: error: ", "").partition("\nSee '")[0]
        raise KerfError(message.strip() or f"{name} ended with status {done.returncode}")
    sys.stderr.write(done.stderr * remarks)
    return done.stdout


def compile_bundle(
    model: Path, options: Sequence[str], bundle: Path, *, remarks: bool = True
) -> str:
    """Returns the plan's table."""
    return run_tool("kerf-compile", [model.absolute(), *options, "-o", bundle], remarks=remarks)
