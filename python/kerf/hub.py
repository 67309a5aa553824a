"""Turns a model's name on the Hugging Face hub into a folder."""

import fnmatch
import os
import re
import sys
import threading
import warnings
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from kerf import text
from kerf.errors import KerfError
from kerf.files import read_object

SINGLE, INDEX, ADAPTER = "model.safetensors", "model.safetensors.index.json", "adapter_config.json"
_QUANTIZATION = ["hf_quant_config.json", "quantize_config.json", "quant_config.json"]
_CONFIGS = ["config.json", "generation_config.json", ADAPTER, *_QUANTIZATION]
# How long the hub may stay silent, with and without a copy in the cache.
_SECONDS_IF_CACHED, _SECONDS = 5, 60


def weight_files(folder: Path) -> list[str]:
    """Repositories often hold further copies of the weights, in other formats or shards."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    files = read_object(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise KerfError(f"{folder / INDEX} has no weight_map")
    return sorted(set(files.values()))


def refuse_adapter(folder: Path, name: str) -> None:
    if (folder / ADAPTER).exists():
        raise KerfError(
            f"{name} has an adapter ({ADAPTER}), which Kerf does not apply; merge it into the base "
            "model with PEFT's merge_and_unload"
        )


def name_of(folder: Path) -> str | None:
    """The model whose snapshot in the hub's cache `folder` is."""
    found = re.search(r"/models--([^/]+)/snapshots/\w+$", str(folder.resolve()))
    return found[1].replace("--", "/") if found else None


def _small_files(with_weights: bool) -> list[str]:
    return [*_CONFIGS, *text.FILES, INDEX] if with_weights else _CONFIGS


def _require_weights(folder: Path, name: str) -> None:
    if missing := [file for file in weight_files(folder) if not (folder / file).exists()]:
        raise KerfError(
            f"{name} has no weights in the safetensors format"
            if missing == [SINGLE]
            else f"{name} lacks {missing[0]}, which its {INDEX} names"
        )


def _fetch(
    name: str, revision: str | None, listed: list[str] | None, *, with_weights: bool
) -> Path:
    """File by file, as transformers does. snapshot_download needs more of a mirror, and where that
    fails it returns whichever files the cache has. Without a list, it asks for each name."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    folders: list[Path] = []

    def download(file: str) -> bool:
        if listed is not None and file not in listed:
            return False
        # A snapshot's name is its commit, which keeps a file from being that of a later one.
        commit = folders[0].name if folders else revision
        try:
            folders.append(Path(hf_hub_download(name, file, revision=commit)).parent)
        except LocalEntryNotFoundError:  # The hub was not reached, so the file may exist.
            raise
        except (EntryNotFoundError, FileNotFoundError):
            return False
        return True

    if not download("config.json") and not download(ADAPTER):
        is_gguf = any(file.endswith(".gguf") for file in listed or ())
        hint = (
            ", only GGUF, which Kerf does not read; use the model's AWQ, GPTQ or 16-bit repository"
        )
        raise KerfError(f"{name} has no config.json{hint * is_gguf}")
    for pattern in _small_files(with_weights):
        for file in fnmatch.filter(listed or [], pattern) if "*" in pattern else [pattern]:
            download(file)
    if with_weights:
        refuse_adapter(folders[0], name)
        if not download(SINGLE):
            for file in weight_files(folders[0]):
                download(file)
        _require_weights(folders[0], name)
    return folders[0]


def cached_folder(name: str, revision: str | None, *, with_weights: bool) -> Path:
    from huggingface_hub import hf_hub_download

    config = hf_hub_download(name, "config.json", revision=revision, local_files_only=True)
    if with_weights:
        _require_weights(Path(config).parent, name)
    return Path(config).parent


def _ask(name: str, revision: str | None, seconds: float) -> Any:
    """The hub's description of the model. A client's own time limit covers neither name lookups
    nor an answer that trickles."""
    from huggingface_hub import model_info

    answer: Future[Any] = Future()

    def ask() -> None:
        try:
            answer.set_result(model_info(name, revision=revision))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    if not wait([answer], seconds).done:
        raise TimeoutError(f"it did not answer in {seconds} s")
    return answer.result()


def _briefly(error: Exception) -> str:
    return " ".join(str(error).split()[:60])


def _download(name: str, revision: str | None, *, with_weights: bool) -> Path:
    # Imported late, since it takes longer than compiling a local model.
    from huggingface_hub import is_offline_mode
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    if is_offline_mode():
        return cached_folder(name, revision, with_weights=with_weights)
    cached = None
    with suppress(OSError, KerfError):
        cached = cached_folder(name, revision, with_weights=with_weights)
    try:
        info = _ask(name, revision, _SECONDS_IF_CACHED if cached else _SECONDS)
    except Exception as error:
        if cached is None:
            if not isinstance(error, HfHubHTTPError):
                raise
            # Some mirrors serve files and do not list them.
            return _fetch(name, revision, None, with_weights=with_weights)
        message = f"using the cached {name}, since the hub failed: {_briefly(error)}"
        warnings.warn(message, stacklevel=4)
        return cached
    listed = [each.rfilename for each in info.siblings or ()]
    return _fetch(name, revision, listed, with_weights=with_weights)


def is_name(model: str | os.PathLike[str]) -> bool:
    """Whether it can only mean a model on the hub."""
    path = Path(model)
    is_file = path.suffix in (".json", ".mlir") or os.path.exists(path)
    return not is_file and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", os.fspath(model)) is not None


def resolve(
    model: str | os.PathLike[str], *, with_weights: bool, revision: str | None = None
) -> Path:
    """A path that exists is returned as it is. Without weights, only the config is fetched."""
    name = os.fspath(model)
    if not is_name(name):
        if not os.path.exists(name):
            raise KerfError(f"{name} does not exist")
        if revision is not None:
            raise KerfError(f"{name} is a local path, and only a model on the hub has a revision")
        return Path(name)
    try:
        return _download(name, revision, with_weights=with_weights)
    except KerfError:
        raise
    except Exception as error:  # Its HTTP client's errors have no common base with its own.
        raise KerfError(
            f"{name} is not a local path, and the hub did not give it: {_briefly(error)}"
        ) from error
