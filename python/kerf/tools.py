"""Finds the compiled parts of Kerf, and runs its commands."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from kerf.errors import Diagnostic, KerfError


def bin_folder() -> Path:
    """$KERF_BIN, else the wheel's own, else the build of this checkout, else from the PATH."""
    if chosen := os.environ.get("KERF_BIN"):
        return Path(chosen).resolve()
    package, on_path = Path(__file__).resolve().parent, shutil.which("kerf-run")
    folders = [package / "_native/bin", package.parents[1] / "build/bin"]
    # An editable installation keeps what it built among the environment's packages.
    folders += [Path(sysconfig.get_path("platlib"), "kerf/_native/bin")]
    folders += [Path(on_path).resolve().parent] if on_path else []
    for folder in folders:
        if (folder.parent / "lib/libkerf_runtime.so").exists():
            return folder
    raise KerfError("Kerf's commands were not found; run 'make', or set KERF_BIN to their folder")


def find_tool(name: str) -> Path:
    path = bin_folder() / name
    if not path.exists():
        raise KerfError(f"{path} does not exist; run 'make', or set KERF_BIN to its folder")
    return path


def _parse_diagnostics(text: str) -> list[Diagnostic]:
    parts = re.split(r"^\S+: (error|warning|remark|note): ", text, flags=re.MULTILINE)[1:]
    return [Diagnostic(*map(str.strip, parts[at : at + 2])) for at in range(0, len(parts), 2)]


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
        message = message.strip() or f"{name} ended with status {done.returncode}"
        raise KerfError(message, diagnostics=_parse_diagnostics(done.stderr))
    sys.stderr.write(done.stderr * remarks)
    return done.stdout


def compile_bundle(
    model: Path, options: Sequence[str], bundle: Path, *, remarks: bool = True
) -> str:
    """Returns the plan's table."""
    return run_tool("kerf-compile", [model.absolute(), *options, "-o", bundle], remarks=remarks)
