"""Keeps the output of requests within a JSON schema, with llguidance's masks."""

import ctypes
import json
import select
import threading
import weakref
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from kerf.errors import KerfError
from kerf.request import Request
from kerf.watching import Watcher

try:
    import llguidance
except ImportError as error:
    raise KerfError("json_schema needs llguidance: pip install 'kerf[serve]'") from error

# Without a limit, a small model may write white space until its tokens run out.
_WHITE_SPACE = r"[ ]|\n[ \t]{0,40}"


class Constraints:
    """An engine's constrained requests, and the one thread that gives them their masks.

    The engine's own thread cannot, since it would stall all requests to wait for Python.
    """

    def __init__(self, tokenizer: Any, vocab_size: int, end_tokens: Sequence[int]) -> None:
        if not end_tokens:
            raise KerfError("json_schema needs an end token, and the model has none")
        self._words = ctypes.c_uint32 * -(-vocab_size // 32)
        try:
            self.vocabulary = llguidance.LLTokenizer(
                tokenizer.to_str(),
                n_vocab=max(vocab_size, tokenizer.get_vocab_size()),
                eos_token=list(end_tokens),
            )
        except ValueError as error:
            raise KerfError(f"json_schema cannot work with this tokenizer: {error}") from error
        self._watcher, self._numbers, self._lock = Watcher(), count(), threading.Lock()
        # Each with its matcher, and the number of its tokens which that has consumed.
        self._open: dict[int, tuple[weakref.ref[Request], llguidance.LLMatcher, int]] = {}
        self._is_running = False

    def compile(self, schema: Mapping[str, Any]) -> llguidance.LLMatcher:
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(
                json.dumps(schema), defaults={"whitespace_pattern": _WHITE_SPACE}
            )
        except (TypeError, ValueError) as error:
            raise KerfError(f"the JSON schema is not valid: {error}") from error
        matcher = llguidance.LLMatcher(self.vocabulary, grammar, log_level=0)
        if matcher.is_error():
            raise KerfError(f"the JSON schema cannot be used: {_first_line(matcher)}")
        return matcher

    def guide(self, request: Request, matcher: llguidance.LLMatcher) -> None:
        with self._lock:
            tag = next(self._numbers)
            self._open[tag] = weakref.ref(request), matcher.deep_copy(), 0
            self._watcher.watch(request._handle, 0, tag)
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="kerf-constraints", daemon=True).start()

    def _run(self) -> None:
        events = select.poll()
        events.register(self._watcher.descriptor, select.POLLIN)
        while self._goes_on():
            events.poll()
            for tag in self._watcher.take():
                self._advance(tag)

    def _goes_on(self) -> bool:
        with self._lock:
            self._is_running = bool(self._open)
            return self._is_running

    def _advance(self, tag: int) -> None:
        reference, matcher, seen = self._open.pop(tag)
        if (request := reference()) is None:
            return
        try:
            now = request._look(0, 0)
            if now.reason:
                return
            matcher.consume_tokens(now.state.tokens[seen : now.length])
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                raise KerfError(f"the output cannot follow the JSON schema: {_first_line(matcher)}")
            request._allow(self._words.from_buffer_copy(mask))
        except KerfError as error:
            request._fail(error)
            return
        self._open[tag] = reference, matcher, now.length
        self._watcher.watch(request._handle, now.length + 1, tag)


def _first_line(matcher: llguidance.LLMatcher) -> str:
    """The others repeat the grammar."""
    return matcher.get_error().partition("\n")[0]
