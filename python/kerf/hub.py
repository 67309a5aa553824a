"""Turns a model's name on the Hugging Face hub into a folder."""

import fnmatch
import glob
import os
import re
import sys
import threading
import warnings
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from kerf import text
from kerf.errors import KerfError
from kerf.files import read_object

SINGLE, INDEX, ADAPTER = "model.safetensors", "model.safetensors.index.json", "adapter_config.json"
_CONFIGS = ["config.json", "generation_config.json", ADAPTER]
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


def _fetch(name: str, revision: str | None, *, with_weights: bool, offline: bool) -> Path:
    from huggingface_hub import snapshot_download

    def download(patterns: list[str], revision: str | None) -> Path:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, local_files_only=offline
            )
        )

    folder = download(_small_files(with_weights), revision)
    if not with_weights:
        return folder
    refuse_adapter(folder, name)
    # A snapshot's name is its commit, which keeps the weights from being those of a later one.
    download([SINGLE, "config.json"], folder.name)
    if missing := [file for file in weight_files(folder) if not (folder / file).exists()]:
        download(list(map(glob.escape, missing)), folder.name)
    if missing := [file for file in missing if not (folder / file).exists()]:
        raise KerfError(
            f"{name} has no weights in the safetensors format"
            if missing == [SINGLE]
            else f"{name} lacks {missing[0]}, which its {INDEX} names"
        )
    return folder


def _find_cached(name: str, revision: str | None, *, with_weights: bool) -> Path | None:
    try:
        return _fetch(name, revision, with_weights=with_weights, offline=True)
    except (OSError, KerfError):
        return None


def _ask(name: str, revision: str | None, seconds: float) -> Any:
    """The hub's description of the model. snapshot_download asks with no time limit, and a
    client's own limit covers neither name lookups nor an answer that trickles."""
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


def _is_current(folder: Path, info: Any, patterns: list[str]) -> bool:
    files = [each.rfilename for each in info.siblings or ()]
    wanted = [file for pattern in patterns for file in fnmatch.filter(files, pattern)]
    return info.sha == folder.name and bool(wanted) and all((folder / f).exists() for f in wanted)


def _briefly(error: Exception) -> str:
    return " ".join(str(error).split()[:60])


def _download(name: str, revision: str | None, *, with_weights: bool) -> Path:
    # Imported late, since it takes longer than compiling a local model.
    from huggingface_hub import is_offline_mode
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    if is_offline_mode():
        return _fetch(name, revision, with_weights=with_weights, offline=True)
    cached = _find_cached(name, revision, with_weights=with_weights)
    try:
        info = _ask(name, revision, _SECONDS_IF_CACHED if cached else _SECONDS)
        if cached and _is_current(cached, info, _small_files(with_weights)):
            return cached
    except Exception as error:
        if cached:
            message = f"using the cached {name}, since the hub failed: {_briefly(error)}"
            warnings.warn(message, stacklevel=4)
            return cached
        if isinstance(error, TimeoutError):
            raise
    return _fetch(name, revision, with_weights=with_weights, offline=False)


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
