"""The text of tokens that arrive one by one, up to a stop string."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

_REPLACEMENT = "\ufffd"
# A character has at most four bytes, and so at most four tokens.
_CHARACTER_TOKENS = 4
# How many tokens in a row may end inside a character, and still be searched for a stop string.
_SEARCHED_TOKENS = 64


def _whole_characters(tokenizer: Any, tokens: Sequence[int]) -> list[int]:
    """DecodeStream would count a context that ends in U+FFFD as new text."""
    for end in range(len(tokens), max(len(tokens) - _CHARACTER_TOKENS, 0), -1):
        if not tokenizer.decode(context := list(tokens[:end])).endswith(_REPLACEMENT):
            return context
    return list(tokenizer.encode("a", add_special_tokens=False).ids) if tokens else []


class TextStream:
    """`after` is the context, which decides such things as a first token's leading space.

    Stop strings are sought only after the first `least` tokens.
    """

    def __init__(
        self,
        tokenizer: Any,
        after: Sequence[int],
        stop: Sequence[str],
        skips_special: bool = True,
        least: int = 0,
    ) -> None:
        self._tokenizer, self._skips_special = tokenizer, skips_special
        self._all_stops, self._least = stop, least
        self._stop: Sequence[str] = ()
        self._decoder = DecodeStream(
            _whole_characters(tokenizer, after), skip_special_tokens=self._skips_special
        )
        # The tokens whose text is not yet known, and how many of them the decoder has seen.
        self._undecoded: list[int] = []
        self._seen = 0
        self._held = ""
        self.stopped = False

    def step(self, token: int) -> str:
        """The text that is now certain. It leaves out the stop string and what follows."""
        self._least -= 1
        self._stop = self._all_stops if self._least < 0 else ()
        text = self._held + self._decode(token)
        # One token may hold whole characters and the start of another.
        is_searched = self._stop and 0 < len(self._undecoded) <= _SEARCHED_TOKENS
        ahead = self._text(self._undecoded).rstrip(_REPLACEMENT) if is_searched else ""
        last = self._cut_at_stop(text + ahead)
        if self.stopped:
            return last
        end = min((self._possible_start(text, stop) for stop in self._stop), default=len(text))
        self._held = text[end:]
        return text[:end]

    def pieces(self, tokens: Iterable[int]) -> Iterator[str]:
        for token in tokens:
            if piece := self.step(token):
                yield piece
            if self.stopped:
                return
        if rest := self.finish():
            yield rest

    def finish(self) -> str:
        """After the last token: the text that was held back."""
        return "" if self.stopped else self._cut_at_stop(self._held + self._text(self._undecoded))

    def _text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=self._skips_special))

    def _cut_at_stop(self, text: str) -> str:
        starts = [start for stop in self._stop if (start := text.find(stop)) >= 0]
        self.stopped = bool(starts)
        return text[: min(starts, default=len(text))]

    @staticmethod
    def _possible_start(text: str, stop: str) -> int:
        starts = range(max(len(text) - len(stop) + 1, 0), len(text))
        return next((start for start in starts if stop.startswith(text[start:])), len(text))

    def _has_no_text(self, token: int) -> bool:
        if self._tokenizer.id_to_token(token) is None:
            return True
        return self._skips_special and self._text([token]) != self._tokenizer.decode([token], False)

    def _decode(self, token: int) -> str:
        if self._has_no_text(token):  # A long run of them would be read again at each step.
            return ""
        self._undecoded.append(token)
        # The decoder reads all undecoded tokens at each step, so a long run of U+FFFD skips it.
        if len(self._undecoded) > _CHARACTER_TOKENS and all(
            self._text(self._undecoded[-count:]).endswith(_REPLACEMENT)
            for count in range(1, _CHARACTER_TOKENS + 1)
        ):
            return ""
        # One invalid byte can also hide any number of valid ones, so it is asked ever more seldom.
        if self._seen > _SEARCHED_TOKENS and len(self._undecoded) < self._seen * 1.25:
            return ""
        piece: str | None
        try:
            piece = self._decoder.step(self._tokenizer, self._undecoded[self._seen :])
        except Exception:  # tokenizers raises the base class.
            # An invalid byte turns its whole run of byte tokens into U+FFFD, and so changes text
            # that has been given out. Decoding starts again at the first token that has not.
            piece = self._text(self._undecoded)
            self._decoder = DecodeStream(self._undecoded, skip_special_tokens=self._skips_special)
        if piece:
            self._undecoded = []
        self._seen = len(self._undecoded)
        return piece or ""
