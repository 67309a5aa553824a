"""From text to token ids and back, with the model's tokenizer as transformers sets it up."""

import json
import logging
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from kerf.errors import KerfError
from kerf.files import Snapshot, scratch_folder
from kerf.streaming import TextStream

Conversation = Sequence[Mapping[str, Any]]
Prompt = str | Conversation

FILES = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
# transformers announces on import that PyTorch is absent, which a tokenizer does not need.
logging.getLogger("transformers").addFilter(
    lambda record: not record.getMessage().startswith("PyTorch was not found")
)
# Arguments of apply_chat_template that would replace the template, or cut or pad its result.
_RESERVED = {
    "chat_template", "conversation", "max_length", "padding", "return_assistant_tokens_mask",
    "return_dict", "return_tensors", "tokenize", "tokenizer_kwargs", "tools", "truncation",
}  # fmt: skip


def _load(folder: Path, name: str | None) -> Any:
    from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

    config = PreTrainedConfig.from_dict({"tokenizer_class": "TokenizersBackend"})
    with suppress(Exception):  # Model IR has no config, and Kerf runs some that fail validation.
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # transformers corrects the tokenizers of some models by their names on the hub.
    config.name_or_path = name or ""
    return AutoTokenizer.from_pretrained(
        folder, config=config, trust_remote_code=False, local_files_only=True
    )


def _require_unicode(value: object, what: str = "the prompt") -> str:
    """Returns all of its text."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        before = text[max(error.start - 20, 0) : error.start].rpartition('"')[2]
        raise KerfError(
            f"{what} is not valid UTF-8: it has {text[error.start]!a} after {before!a}"
        ) from None
    return text


def refuse_bytes(prompt: object) -> None:
    """Bytes would otherwise pass for a list of token ids."""
    if isinstance(prompt, bytes | bytearray | memoryview):
        raise KerfError("a prompt is a str, chat messages or token ids, not bytes; decode it first")


class Tokenizer:
    """`name` is the model's on the hub. A model may have more ids than its tokenizer."""

    def __init__(self, files: Snapshot, name: str | None = None, vocab_size: int = 0) -> None:
        if "tokenizer.json" not in files:
            raise KerfError(
                f"{files.folder / 'tokenizer.json'} is missing; text needs it, though token ids "
                "do not"
            )
        with scratch_folder() as clean:
            files.write(clean)
            try:
                self._tokenizer = _load(clean, name)
                self._backend = self._tokenizer.backend_tokenizer
            except Exception as error:  # tokenizers raises the base class.
                reason = str(error).replace(str(clean), str(files.folder))
                raise KerfError(
                    f"{files.folder / 'tokenizer.json'} and the settings beside it make no "
                    f"tokenizer: {type(error).__name__}: {reason}"
                ) from error
        # transformers turns these off in every call, and two threads may not do so at once.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._size = max(vocab_size, len(self._tokenizer))
        added = self._tokenizer.added_tokens_decoder.items()
        self.special_ids: dict[str, int] = {t.content: id for id, t in added if t.special}

    def is_chat(self, prompt: Prompt, chat: bool | None) -> bool:
        has_template = self._tokenizer.chat_template is not None
        return not isinstance(prompt, str) or (has_template if chat is None else chat)

    def encode(
        self,
        prompt: Prompt,
        chat: bool | None = None,
        *,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_special_tokens: bool = True,
    ) -> list[int]:
        """By default, a string becomes a user's message if the model has a chat template."""
        refuse_bytes(prompt)
        _require_unicode([prompt, tools, chat_template_kwargs])
        if self.is_chat(prompt, chat):
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            return self._apply_template(messages, tools, chat_template_kwargs or {})
        if tools or chat_template_kwargs:
            raise KerfError("tools and chat_template_kwargs need a chat template, and none applies")
        return list(
            self._tokenizer.encode(prompt, add_special_tokens=add_special_tokens, verbose=False)
        )

    def _apply_template(
        self, messages: Conversation, tools: Sequence[Any] | None, variables: Mapping[str, Any]
    ) -> list[int]:
        if self._tokenizer.chat_template is None:
            raise KerfError("the model has no chat template, so it takes only plain text")
        for index, message in enumerate(messages):
            if not isinstance(message, Mapping) or "role" not in message:
                raise TypeError(f"message {index} is no mapping with a 'role' and a 'content'")
            refuse_bytes(message.get("content"))
        if reserved := variables.keys() & _RESERVED:
            raise KerfError(f"chat_template_kwargs cannot set {min(reserved)!r}")
        defaults = {"add_generation_prompt": not variables.get("continue_final_message")}
        # A special token in a user's or a tool's text could forge a turn, so it stays text. Other
        # chats are left alone, since templates look for tokens such as </think> in past answers.
        outside = _require_unicode([dict(m) for m in messages if m["role"] in ("user", "tool")])
        if any(token in outside for token in self.special_ids):
            defaults["sanitize_control_tokens"] = True
        try:
            return list(
                self._tokenizer.apply_chat_template(
                    [dict(message) for message in messages],
                    tools=tools,
                    return_dict=False,
                    tokenizer_kwargs={"verbose": False},
                    **{**defaults, **variables},
                )
            )
        except Exception as error:  # A template's expressions may raise anything.
            raise KerfError(
                f"the model's chat template failed on these messages: {error}"
            ) from error

    def stream(
        self,
        after: Sequence[int] = (),
        stop: Sequence[str] = (),
        *,
        skip_special_tokens: bool = True,
        min_new_tokens: int | None = None,
    ) -> TextStream:
        """For the text that follows the tokens `after`."""
        _require_unicode(stop, "a stop string")
        return TextStream(self._backend, after, stop, skip_special_tokens, min_new_tokens or 0)

    def decode(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yields the text in pieces of whole characters, without special tokens."""
        return self.stream(list(map(self._check, after))).pieces(map(self._check, tokens))

    def _check(self, token: int) -> int:
        if not 0 <= (token := operator.index(token)) < self._size:
            raise KerfError(
                f"token {token} is outside the vocabulary, whose ids are 0 to {self._size - 1}"
            )
        return token
