"""Finds the compiled parts of Kerf, and runs the compiler."""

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


def compiler() -> Path:
    path = bin_folder() / "kerf-compile"
    if not path.exists():
        raise KerfError(f"{path} does not exist; run 'make', or set KERF_BIN to its folder")
    return path


def compile_bundle(model: Path, options: Sequence[str], bundle: Path) -> str:
    """Returns the plan's table."""
    done = subprocess.run(
        [compiler(), model.absolute(), *options, "-o", bundle],
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode != 0:
        message = done.stderr.replace("kerf-compile: error: ", "").partition("\nSee '")[0]
        raise KerfError(message.strip() or f"kerf-compile ended with status {done.returncode}")
    sys.stderr.write(done.stderr)
    return done.stdout
