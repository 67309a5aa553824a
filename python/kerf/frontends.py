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
# How an importer ends its refusal of a setting that is valid.
_LEFT_TO_EXPORT = "; `kerf compile` can try the export"


def is_ir(model: Path) -> bool:
    return not model.is_dir() and model.suffix.lower() != ".json"


def _own_weights(model: Path) -> Path | None:
    """Also in formats that kerf-compile will refuse."""
    suffixes = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".h5"}
    files = model.iterdir() if model.is_dir() else ()
    has_some = any(file.suffix in suffixes and file.stem != "training_args" for file in files)
    return model if has_some or (model / hub.INDEX).exists() else None


def _refusal_of_importers(model: Path) -> KerfError | None:
    """None also for a config that is not valid, which kerf-compile will say."""
    config = model / "config.json" if model.is_dir() else model
    try:
        # Without a config, kerf-compile says best what the folder is.
        if config.exists():
            run_tool(
                "kerf-translate", ["--import-hf", config.absolute(), "--dtype=f32"], remarks=False
            )
    except KerfError as error:
        return error if str(error).endswith(_LEFT_TO_EXPORT) else None
    return None


def export_ir(
    model: Path, frontend: str, dtype: str | None, weights: Path | None = None
) -> str | None:
    """The exported model, or None if kerf-compile is to read `model` itself."""
    if (frontend := str(frontend).lower()) not in NAMES:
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

        weights = _own_weights(model) or weights
        text, has_weights = export_model(model, weights, dtype)
    except KerfError as error:
        # An importer that knows the family names the setting in the way.
        if refusal is None or ("model_type is" in str(refusal) and find_spec("torch")):
            raise
        raise KerfError(
            f"{str(refusal).removesuffix(_LEFT_TO_EXPORT)}\nNor can it be exported: {error}",
            diagnostics=refusal.diagnostics,
        ) from error
    try:
        flags = ["--kerf-raise", "--mlir-print-debuginfo", "--mlir-print-local-scope"]
        text = run_tool("kerf-opt", flags, text)
    except KerfError as error:
        cause = str(error).partition("\n")[0].rpartition("error: ")[2]
        raise KerfError(f"{model} describes no valid model: {cause}") from error
    stored = [f"--weights={weights}"] * has_weights
    return run_tool("kerf-translate", [f"--import-hf={model}", "--exported", *stored], text)


def resolve(model: str, weights: Path | None, revision: str | None, *, makes_bundle: bool) -> Path:
    """Of a model on the hub, it fetches the weights only if a bundle needs those."""
    path = hub.resolve(model, with_weights=makes_bundle and not weights, revision=revision)
    return path / "config.json" if weights and hub.is_name(model) else path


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
        yield [
            file,
            f"--exported-from={model.absolute()}",
            *[f"--weights={weights}"] * bool(weights),
        ]
