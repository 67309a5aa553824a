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


def _load_tokenizer(file: Path) -> Any:
    # Settings saved from training would cut a prompt short, or pad it, without a word.
    settings = json.loads(file.read_text("utf-8-sig")) | {"truncation": None, "padding": None}
    loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(settings))
    # From tokenizers 1.0 on, only a compiled one encodes.
    return loaded.compile() if hasattr(loaded, "compile") else loaded


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        file = folder / "tokenizer.json"
        if not file.exists():
            raise KerfError(f"{file} is missing; text needs it, though token ids do not")
        try:
            self._tokenizer = _load_tokenizer(file)
            file = folder / "tokenizer_config.json"
            self._config = dict(json.loads(file.read_text("utf-8-sig"))) if file.exists() else {}
            file = folder / "chat_template.jinja"
            template = file.read_text("utf-8-sig") if file.exists() else None
        except Exception as error:  # tokenizers raises the base class.
            raise KerfError(f"{file} cannot be read: {error}") from error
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
        except jinja2.TemplateError as error:
            raise KerfError(f"the model's chat template failed: {error}") from error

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
