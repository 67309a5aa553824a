"""Chooses how a model becomes IR: by an importer, or by exporting transformers' code."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from kerf import hub
from kerf.errors import KerfError
from kerf.files import scratch_folder
from kerf.tools import run_tool

NAMES = ("auto", "importer", "export")
_NEEDS_TORCH = "needs PyTorch, which only compiling uses: pip install 'kerf[torch]'"


def is_ir(model: Path) -> bool:
    return not model.is_dir() and model.suffix.lower() != ".json"


def _own_weights(model: Path) -> Path | None:
    is_listed = model.is_dir() and (
        any(model.glob("*.safetensors")) or (model / hub.INDEX).exists()
    )
    return model if is_listed else None


def _refusal_of_importers(model: Path) -> KerfError | None:
    config = model / "config.json" if model.is_dir() else model
    try:
        # Without a config, kerf-compile says best what the folder is.
        if config.exists():
            run_tool(
                "kerf-translate", ["--import-hf", config.absolute(), "--dtype=f32"], remarks=False
            )
    except KerfError as error:
        return error
    return None


def export_ir(
    model: Path, frontend: str, dtype: str | None, weights: Path | None = None
) -> str | None:
    """The exported model, or None if kerf-compile is to read `model` itself."""
    if (frontend := frontend.lower()) not in NAMES:
        raise KerfError(f"the frontend {frontend!r} is not one of {', '.join(NAMES)}")
    if is_ir(model) or frontend == "importer":
        return None
    refusal = _refusal_of_importers(model) if frontend == "auto" else None
    if frontend == "auto" and refusal is None:
        return None
    try:
        if find_spec("torch") is None:
            raise KerfError(f"exporting transformers' own code {_NEEDS_TORCH}")
        from kerf.language.exporter import export_model

        text = export_model(model, _own_weights(model) or weights, dtype)
    except KerfError as error:
        # An importer that knows the family names the setting in the way.
        if refusal is None or ("model_type is" in str(refusal) and find_spec("torch")):
            raise
        raise KerfError(
            f"{refusal}\nThe export cannot take it either: {error}", diagnostics=refusal.diagnostics
        ) from error
    return run_tool(
        "kerf-opt", ["--kerf-raise", "--mlir-print-debuginfo", "--mlir-print-local-scope"], text
    )


@contextmanager
def compiler_input(
    model: Path, frontend: str, dtype: str | None, weights: Path | None, *, makes_bundle: bool
) -> Iterator[Sequence[str | Path]]:
    """The arguments that give kerf-compile the model, its type and its weights."""
    text = export_ir(model, frontend, dtype, weights)
    if text is None:
        yield [
            model.absolute(),
            *[f"--dtype={dtype}"] * bool(dtype),
            *[f"--weights={weights}"] * bool(weights),
        ]
        return
    if weights and _own_weights(model):
        raise KerfError(f"{model} has weights of its own; for others, name its config.json")
    weights = weights or (_own_weights(model) if makes_bundle else None)
    with scratch_folder() as scratch:
        # A report takes its title from this name.
        file = scratch / f"{model.resolve().name}.mlir"
        file.write_text(text, "utf-8")
        yield [file, *[f"--weights={weights}"] * bool(weights)]
