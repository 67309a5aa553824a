"""What chats and completions share: from a body to the engine's requests, and their usage."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

from kerf.engine import Engine
from kerf.request import Request
from kerf.serving.choices import Choice, Piece
from kerf.serving.errors import ApiError
from kerf.serving.protocol import Generation
from kerf.streaming import TextStream

Json = dict[str, Any]

_AS_THEY_ARE = {
    "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty",
    "frequency_penalty", "logit_bias", "ignore_eos", "cache_salt",
}  # fmt: skip


def encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


class Job(ABC):
    """A subclass's constructor submits its requests, and may take long."""

    PREFIX: ClassVar[str]
    OBJECTS: ClassVar[tuple[str, str]]
    """The names of a whole answer and of a chunk."""

    def __init__(self, engine: Engine, name: str, body: Generation) -> None:
        self.engine, self.body = engine, body
        self.choices: list[Choice] = []
        self.stop = [body.stop] if isinstance(body.stop, str) else body.stop
        self.stop = [text for text in self.stop if text]
        self._head = {
            "id": f"{self.PREFIX}-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "model": name,
        }

    @abstractmethod
    def whole(self, piece: Piece) -> Json:
        """A choice of the answer, from its pieces joined into one."""

    @abstractmethod
    def part(self, piece: Piece) -> Json:
        """The same for one chunk of a stream."""

    def answer(self, choices: list[Json], *, has_usage: bool) -> Json:
        answer = self._head | {"object": self.OBJECTS[self.body.stream], "choices": choices}
        return answer | {"usage": self._usage()} if has_usage else answer

    def cancel(self) -> None:
        for choice in self.choices:
            choice.request.cancel()

    def schema(self) -> Json | None:
        given = self.body.response_format
        if given and given.json_schema and given.type != "json_schema":
            reason = f"response_format has a json_schema, but the type {given.type}"
            raise ApiError(400, reason, "response_format")
        if given is None or given.type == "text":
            return None
        if given.type == "json_object":
            return {"type": "object"}
        if given.json_schema is None:
            raise ApiError(400, "response_format lacks its json_schema", "response_format")
        # Then keywords that cannot be enforced are passed over, and not refused.
        lenient = {} if given.json_schema.strict else {"x-guidance": {"lenient": True}}
        return given.json_schema.schema_ | lenient

    def submit(self, prompts: Sequence[list[int]], most: int | None, **more: Any) -> list[Request]:
        body, context = self.body, self.engine.max_context
        longest = max(map(len, prompts))
        if longest > context:
            raise ApiError(
                400,
                f"the prompt has {longest} tokens, and the maximum context length is {context}",
                code="context_length_exceeded",
            )
        if most is not None and (body.min_tokens or 0) > most:
            raise ApiError(
                400, f"min_tokens is above the {most} tokens that are allowed", "min_tokens"
            )
        options = self.engine._config.sampling | body.model_dump(
            include=_AS_THEY_ARE, exclude_none=True
        )
        options["top_k"] = min(max(options.get("top_k", 0), 0), self.engine.vocab_size)
        if options["temperature"] < 1e-5:
            options |= {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0}
        if body.logit_bias:  # OpenAI's lowest bias is a ban.
            options["logit_bias"] = {
                token: bias if bias > -100 else float("-inf")
                for token, bias in body.logit_bias.items()
            }
        # Decoded text has no special tokens, so they are found by their ids.
        special = self.engine.tokenizer.special_ids
        return self.engine.submit_all(
            prompts,
            n=body.n,
            max_new_tokens=min(
                most or context, context + 1 - longest if body.ignore_eos else context
            ),
            min_new_tokens=body.min_tokens,  # type: ignore[arg-type]
            seed=None if body.seed is None else body.seed % 2**63,
            stop_tokens=[*body.stop_token_ids, *(special[s] for s in self.stop if s in special)],
            **options,
            **more,
        )

    def new_stream(self, after: Sequence[int], *, skips_special: bool) -> TextStream:
        return self.engine.tokenizer.stream(
            after, self.stop, skip_special_tokens=skips_special, min_new_tokens=self.body.min_tokens
        )

    def spell(self, token: int) -> str:
        """A token's own text, with the space that some decoders drop at the start."""
        backend = self.engine.tokenizer._backend
        ids, text = self._anchor
        return str(backend.decode([*ids, token], skip_special_tokens=False)).removeprefix(text)

    @cached_property
    def _anchor(self) -> tuple[list[int], str]:
        backend = self.engine.tokenizer._backend
        ids = backend.encode("a", add_special_tokens=False).ids
        return ids, backend.decode(ids)

    def _usage(self) -> Json:
        firsts = [choice.request for choice in self.choices[:: self.body.n]]
        prompt = sum(request.prompt_tokens for request in firsts)
        new = sum(choice.tokens for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens() for r in firsts)},
        }
