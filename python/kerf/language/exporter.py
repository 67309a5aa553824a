"""From a model's folder or config to its IR."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from kerf import hub
from kerf.errors import KerfError
from kerf.files import read_object
from kerf.language import model, ops
from kerf.language.refusals import explaining
from kerf.language.translation import LanguageTranslation
from kerf.language.weights import Checkpoint, Weights
from kerf.pytorch.walk import DTYPES_BY_NAME


def _choose_dtype(
    given: str | None, settings: Mapping[str, Any], checkpoint: Checkpoint | None
) -> torch.dtype:
    name = given or settings.get("dtype") or settings.get("torch_dtype") or "auto"
    if name == "auto" and not given:
        name = checkpoint.main_type() if checkpoint else "f32"
    if str(name).lower() not in DTYPES_BY_NAME:
        raise KerfError(
            f"the type {name} is not f32, bf16 or f16; choose one of those with --dtype"
        )
    return DTYPES_BY_NAME[str(name).lower()]


def _end_tokens(config: Any, folder: Path | None) -> list[int]:
    lists = [getattr(own, "eos_token_id", None) for own in (config, config.get_text_config())]
    if folder and (folder / "generation_config.json").exists():
        lists.append(read_object(folder / "generation_config.json").get("eos_token_id"))
    ids = [
        id for own in lists if own is not None for id in (own if isinstance(own, list) else [own])
    ]
    if not all(type(id) is int and id < 2**31 for id in ids):
        raise KerfError("eos_token_id must be a token id or a list of them")
    return sorted({id for id in ids if id >= 0})


def _open(weights: Path) -> Checkpoint | None:
    """A plan needs no weights, and for a bundle kerf-compile says best what is wrong with them."""
    try:
        return Checkpoint(weights)
    except (OSError, SafetensorError) as error:
        warnings.warn(f"the weights in {weights} cannot be read: {error}", stacklevel=1)
        return None


def export_model(path: Path, weights: Path | None, dtype: str | None) -> tuple[str, bool]:
    """`path` is a folder or a config. The names of the weights are those in `weights`, if those are
    given and can be read, which it also returns."""
    origin = path / "config.json" if path.is_dir() else path
    settings = read_object(origin)
    config = model.read_config(settings, origin)
    text = settings.get("text_config")
    settings = (text if isinstance(text, dict) else {}) | {
        k: v for k, v in settings.items() if v is not None
    }
    if settings.get("transformers_weights", hub.SINGLE) not in (hub.SINGLE, hub.INDEX):
        raise KerfError(
            f"{origin} sets transformers_weights, and Kerf reads only {hub.SINGLE} or its index"
        )
    checkpoint = _open(weights) if weights else None
    chosen = _choose_dtype(dtype, settings, checkpoint)
    with explaining(f"{origin} gives no context length"):
        context = model.context_length(config)
    module = model.build(config, chosen)
    with explaining("transformers cannot name the model's weights"):
        sources = Weights(module, checkpoint)
    program = model.trace(module, context, ops.TABLE)
    ends = ", ".join(map(str, _end_tokens(config, path if path.is_dir() else None)))
    attributes = (
        f"kerf.context_length = {context}, kerf.eos_tokens = array<i32{': ' * bool(ends)}{ends}>"
    )
    with explaining("Kerf cannot follow the model's code"):
        translation = LanguageTranslation(program, sources, chosen, context)
        return translation.text(f" attributes {{{attributes}}}"), checkpoint is not None
