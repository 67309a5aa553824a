"""A model's small files, and the runtime's routines for temporary folders and outputs."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from ctypes import c_char_p, c_void_p
from pathlib import Path
from typing import Any, TypeVar

from kerf import native
from kerf.errors import KerfError

_Json = TypeVar("_Json", dict[str, Any], list[Any])


def _as_text(path: Path, content: bytes | OSError) -> str:
    try:
        if isinstance(content, OSError):
            raise content
        text = content.decode("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise KerfError(f"{path} cannot be read: {error}") from error
    if not text.strip():
        raise KerfError(f"{path} is empty; download it again, or remove it")
    return text


def parse_json(text: str, kind: type[_Json], origin: str | Path) -> _Json:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise KerfError(f"{origin} is not valid JSON: {error}") from error
    if not isinstance(value, kind):
        raise KerfError(f"{origin} must hold a JSON {'object' if kind is dict else 'array'}")
    return value


def _read(path: Path) -> bytes | OSError:
    try:
        return path.read_bytes()
    except OSError as error:
        return error


def read_text(path: Path) -> str:
    return _as_text(path, _read(path))


def read_object(path: Path) -> dict[str, Any]:
    return parse_json(read_text(path), dict, path)


class Snapshot:
    """Text files as they are now, since a bundle may be replaced while its engine runs.

    A file that cannot be read is an error only once it is needed.
    """

    def __init__(self, folder: Path, patterns: Iterable[str]) -> None:
        self.folder = folder
        # A broken link is listed, and so gets its error.
        self._contents = {
            str(path.relative_to(folder)): _read(path)
            for pattern in patterns
            for path in (folder.glob(pattern) if "*" in pattern else [folder / pattern])
            if os.path.lexists(path)
        }

    def __contains__(self, name: str) -> bool:
        return name in self._contents

    def refuse_changes(self, checksums: Mapping[str, str]) -> None:
        """Makes a packed bundle's copy unreadable if it is not what was packed."""
        has_checksum = native.library().kerf_private_has_checksum
        for name, content in self._contents.items():
            if name not in checksums or isinstance(content, OSError):
                continue
            if not has_checksum(content, len(content), checksums[name].encode()):
                self._contents[name] = OSError(
                    "it was edited or damaged after packing; pack the model again"
                )

    def _text(self, name: str) -> str:
        return _as_text(self.folder / name, self._contents[name])

    def object(self, name: str) -> dict[str, Any]:
        return parse_json(self._text(name), dict, self.folder / name)

    def write(self, folder: Path) -> None:
        """As checked UTF-8 without a byte order mark, which transformers would take for text."""
        for name in self._contents:
            text = self._text(name)
            if name.endswith(".json"):
                parse_json(text, dict, self.folder / name)
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(text.encode())


@contextmanager
def _opened(destination: Path | None) -> Iterator[tuple[c_void_p, Path]]:
    api, handle, path = native.library(), c_void_p(), c_char_p()
    api.kerf_private_output_open(destination and os.fsencode(destination), handle, path)
    owner = os.getpid()
    try:
        yield handle, Path(os.fsdecode(path.value or b""))
    finally:
        if os.getpid() == owner:
            api.kerf_private_output_close(handle)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. If the process is killed, the next call removes it."""
    with _opened(None) as (_, path):
        yield path


@contextmanager
def replacing(*destinations: Path) -> Iterator[list[Path]]:
    """Gives files to write, which take the places of `destinations` only if all goes well."""
    with ExitStack() as stack:
        outputs = [stack.enter_context(_opened(path)) for path in destinations]
        yield [path for _, path in outputs]
        for handle, _ in outputs:
            native.library().kerf_private_output_commit(handle)
