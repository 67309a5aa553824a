"""/v1/completions."""

from collections.abc import Sequence
from typing import Any

from kerf.engine import Engine
from kerf.serving.choices import Choice, Piece
from kerf.serving.errors import ApiError
from kerf.serving.jobs import Job, Json
from kerf.serving.parsing import Parser
from kerf.serving.protocol import Completion
from kerf.streaming import TextStream

_USUAL_TOKENS = 16


class CompletionJob(Job):
    PREFIX = "cmpl"
    OBJECTS = ("text_completion", "text_completion")
    body: Completion

    def __init__(self, engine: Engine, name: str, body: Completion) -> None:
        super().__init__(engine, name, body)
        given: Any = body.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        self._given: list[str | list[int]] = [given] if is_one else given
        if (count := len(self._given) * body.n) > engine.max_requests:
            message = f"{count} samples were asked for, and the queue holds {engine.max_requests}"
            raise ApiError(400, message, "prompt")
        tokenizer = engine.tokenizer
        self._prompts = [
            tokenizer.encode(prompt, False, add_special_tokens=body.add_special_tokens)
            if isinstance(prompt, str)
            else prompt
            for prompt in self._given
        ]
        has_logprobs = body.logprobs is not None
        scores_prompt = has_logprobs and body.echo
        requests = self.submit(
            self._prompts,
            _USUAL_TOKENS if body.max_tokens is None else max(body.max_tokens, 1),
            json_schema=self.schema(),
            logprobs=has_logprobs,
            top_logprobs=body.logprobs,
            score_from=int(scores_prompt),
        )
        for index, request in enumerate(requests):
            prompt = self._prompts[index // body.n]
            stream = self.new_stream(prompt, skips_special=body.skip_special_tokens)
            self.choices.append(
                Choice(
                    index,
                    request,
                    stream,
                    Parser(),
                    has_logprobs=has_logprobs,
                    scored=(len(prompt) - 1) * scores_prompt,
                    most=0 if body.max_tokens == 0 else None,
                )
            )
        # For each choice that has begun, where the text of its next token starts, and its decoder.
        self._offsets: dict[int, int] = {}
        self._decoders: dict[int, TextStream] = {}

    def whole(self, piece: Piece) -> Json:
        return self.part(piece)

    def part(self, piece: Piece) -> Json:
        text = "".join(str(one.value) for one in piece.found)
        rows: list[tuple[int, float | None, dict[int, float] | None]] = [
            (token, logprob, top | {token: logprob}) for token, logprob, top in piece.logprobs
        ]
        if piece.index not in self._offsets and self.body.echo:
            number = piece.index // self.body.n
            given, ids = self._given[number], self._prompts[number]
            text = (given if isinstance(given, str) else self._decode(ids)) + text
            rows.insert(0, (ids[0], None, None))
        self._offsets.setdefault(piece.index, 0)
        return {
            "index": piece.index,
            "text": text,
            "logprobs": None if self.body.logprobs is None else self._logprobs(piece.index, rows),
            "finish_reason": piece.finish_reason,
        }

    def _decode(self, ids: list[int]) -> str:
        return str(self.engine.tokenizer._backend.decode(ids, self.body.skip_special_tokens))

    def _logprobs(
        self, index: int, rows: Sequence[tuple[int, float | None, dict[int, float] | None]]
    ) -> Json:
        if index not in self._decoders:
            self._decoders[index] = self.engine.tokenizer.stream(
                () if self.body.echo else self._prompts[index // self.body.n],
                skip_special_tokens=self.body.skip_special_tokens,
            )
        tokens, offsets = [self.spell(token) for token, _, _ in rows], []
        for token, _, _ in rows:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(self._decoders[index].step(token))
        return {
            "tokens": tokens,
            "token_logprobs": [logprob for _, logprob, _ in rows],
            "top_logprobs": [top and self._by_text(top) for _, _, top in rows],
            "text_offset": offsets,
        }

    def _by_text(self, top: dict[int, float]) -> dict[str, float]:
        """Of tokens that read alike, the likeliest counts."""
        spelled: dict[str, float] = {}
        for token, logprob in top.items():
            spelled.setdefault(self.spell(token), logprob)
        return spelled
