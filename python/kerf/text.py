"""Between text and token ids: a checkpoint's tokenizer and chat template."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kerf.errors import KerfError

Conversation = Sequence[Mapping[str, str]]
Prompt = str | Conversation


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, **options: Any) -> str:
    # Jinja's own filter escapes HTML, which would change the prompt.
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _load_tokenizer(text: str) -> Any:
    # Settings saved from training would cut a prompt short, or pad it, without a word.
    settings = json.loads(text) | {"truncation": None, "padding": None}
    loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(settings))
    # From tokenizers 1.0 on, only a compiled one encodes.
    return loaded.compile() if hasattr(loaded, "compile") else loaded


class TokenizerFiles:
    """Their content at one moment, since a bundle may be replaced while its engine runs."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._contents: dict[str, bytes | OSError] = {}
        for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
            try:
                self._contents[name] = (folder / name).read_bytes()
            except OSError as error:
                self._contents[name] = error

    def read(self, name: str) -> str | None:
        """None if there was no such file."""
        content = self._contents[name]
        if isinstance(content, FileNotFoundError):
            return None
        if isinstance(content, OSError):
            raise content
        return content.decode("utf-8-sig")


class Tokenizer:
    def __init__(self, source: Path | TokenizerFiles) -> None:
        files = TokenizerFiles(source) if isinstance(source, Path) else source
        try:
            if (settings := files.read(name := "tokenizer.json")) is None:
                raise FileNotFoundError
            self._tokenizer = _load_tokenizer(settings)
            self._config = dict(json.loads(files.read(name := "tokenizer_config.json") or "{}"))
            template = files.read(name := "chat_template.jinja")
        except FileNotFoundError:
            raise KerfError(
                f"{files.folder / name} is missing; text needs it, though token ids do not"
            ) from None
        except Exception as error:  # tokenizers raises the base class.
            raise KerfError(f"{files.folder / name} cannot be read: {error}") from error
        template = template or self._config.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        self._template: str | None = template

    def is_chat(self, prompt: Prompt, chat: bool | None) -> bool:
        return not isinstance(prompt, str) or (self._template is not None if chat is None else chat)

    def encode(self, prompt: Prompt, chat: bool | None = None) -> list[int]:
        """By default, a string becomes a user's message if the model has a chat template."""
        if isinstance(prompt, str) and not self.is_chat(prompt, chat):
            return list(self._tokenizer.encode(prompt).ids)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return list(self._tokenizer.encode(self._render(messages), add_special_tokens=False).ids)

    def _render(self, messages: Conversation) -> str:
        if self._template is None:
            raise KerfError("the model has no chat template, so it takes only plain text")
        for index, message in enumerate(messages):
            if not isinstance(message, Mapping) or "role" not in message:
                raise TypeError(f"message {index} is no mapping with a 'role' and a 'content'")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        special = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in self._config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        try:
            return environment.from_string(self._template).render(
                messages=messages,
                add_generation_prompt=True,
                tools=None,
                documents=None,
                raise_exception=_raise_exception,
                strftime_now=lambda pattern: datetime.now().strftime(pattern),
                **special,
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise KerfError(
                f"the model's chat template failed on these messages: {error}"
            ) from error

    def decode(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yields text as it becomes whole: a token can end inside a character, and can have a
        leading space only because of those before it."""
        window = list(after[-4:])
        shown = str(self._tokenizer.decode(window))
        text = shown
        for token in tokens:
            window.append(token)
            text = self._tokenizer.decode(window)
            if not text.endswith("\ufffd") and len(text) > len(shown):
                yield text[len(shown) :]
                del window[:-8]
                shown = text = self._tokenizer.decode(window)
        if len(text) > len(shown):
            yield text[len(shown) :]
