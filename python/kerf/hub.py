"""Turns a model's name on the Hugging Face hub into a folder."""

import os
import re
import sys
from pathlib import Path

from kerf.errors import KerfError

CONFIGS = ["config.json", "generation_config.json"]
# Repositories often hold further copies of the weights, in other formats or under other names.
WEIGHTS = ["model.safetensors", "model.safetensors.index.json", "model-*.safetensors"]
TOKENIZER = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]


def resolve(model: str | os.PathLike[str], *, with_weights: bool) -> Path:
    """A path that exists is returned as it is. Without weights, only the config is fetched."""
    path, name = Path(model), os.fspath(model)
    if path.exists():
        return path
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) or path.suffix in (".json", ".mlir"):
        raise KerfError(f"{name} does not exist")

    # Imported late, since it takes longer than compiling a local model.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    files = CONFIGS + WEIGHTS + TOKENIZER if with_weights else CONFIGS
    try:
        folder = Path(snapshot_download(name, allow_patterns=files))
    except Exception as error:  # Its HTTP client's errors have no common base with its own.
        reason = " ".join(str(error).split()[:60])
        raise KerfError(
            f"{name} is not a local path, and the hub did not give it: {reason}"
        ) from error
    if with_weights and not any(folder.glob("model*.safetensors")):
        raise KerfError(f"{name} has no weights in the safetensors format")
    return folder
