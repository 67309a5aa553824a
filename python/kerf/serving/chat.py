"""/v1/chat/completions."""

import json
import secrets
import string
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from kerf.engine import Engine
from kerf.serving import parsing
from kerf.serving.choices import Choice, Piece
from kerf.serving.errors import ApiError
from kerf.serving.jobs import Job, Json
from kerf.serving.protocol import Chat, Function, Message, Tool

# The tokens at a prompt's end in which it may open the answer's reasoning.
_OPENING_TOKENS = 8


def _for_template(message: Message, place: str) -> Json:
    result = message.model_dump(exclude={"tool_calls"}, exclude_none=True)
    result["role"] = {"developer": "system"}.get(message.role, message.role)
    if not isinstance(message.content, str):
        for part in message.content:
            if part.type not in ("text", "input_text", "output_text") or part.text is None:
                reason = (
                    f"{place} has a part of type {part.type!r} without text; Kerf reads only text"
                )
                raise ApiError(400, reason, place)
        result["content"] = "\n".join(part.text or "" for part in message.content)
    if "reasoning" in result:
        result.setdefault("reasoning_content", result["reasoning"])
    for call in message.tool_calls:
        own = call.model_dump()
        if isinstance(text := call.function.arguments, str):
            try:
                own["function"]["arguments"] = json.loads(text or "{}")
            except (ValueError, RecursionError) as error:
                reason = f"{place} has a tool call whose arguments are not JSON: {error}"
                raise ApiError(400, reason, place) from error
        result.setdefault("tool_calls", []).append(own)
    return result


def _schema_of_call(function: Function, number: int) -> Json:
    # With an id of its own, its references keep their meaning.
    arguments = {"type": "object", "$id": f"urn:kerf:tool:{number}"} | (
        function.parameters or {"additionalProperties": False}
    )
    arguments.pop("$schema", None)  # An older dialect would not know that id.
    return {
        "type": "object",
        "properties": {"name": {"const": function.name}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def _new_call_id() -> str:
    """Some chat templates take back only nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


class ChatJob(Job):
    PREFIX = "chatcmpl"
    OBJECTS = ("chat.completion", "chat.completion.chunk")
    body: Chat

    def __init__(self, engine: Engine, name: str, body: Chat) -> None:
        super().__init__(engine, name, body)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs", "top_logprobs")
        self._template = str(engine.tokenizer._tokenizer.chat_template)
        tools = [
            tool.model_dump(exclude={"function": {"strict"}}, exclude_none=True)
            for tool in body.tools
            if body.tool_choice != "none"
        ]
        if tools and "tools" not in self._template:
            raise ApiError(400, "the model's chat template takes no tools", "tools")
        forced, variables = self._forced_calls(), self._variables()
        prompt = engine.tokenizer.encode(
            [_for_template(message, f"messages.{at}") for at, message in enumerate(body.messages)],
            tools=tools or None,
            chat_template_kwargs=variables,
        )
        schema = forced or self.schema()
        continues = variables.get("continue_final_message")
        if continues and schema is not None:
            reason = (
                "a schema holds for a whole answer, so continue_final_message cannot go with it"
            )
            raise ApiError(400, reason, "continue_final_message")
        new_parser, shown = self._choose_parser(prompt, tools, schema is not None, bool(forced))
        special = set(engine.tokenizer.special_ids.values())
        requests = self.submit(
            [prompt],
            body.max_completion_tokens or body.max_tokens,
            json_schema=schema,
            logprobs=body.logprobs,
            top_logprobs=body.top_logprobs,
        )
        context = prompt if continues else []
        self.choices = [
            Choice(
                index,
                request,
                self.new_stream(context, skips_special=False),
                new_parser(),
                hidden=special.difference(shown) if body.skip_special_tokens else (),
                has_logprobs=body.logprobs,
            )
            for index, request in enumerate(requests)
        ]
        self._begun: set[int] = set()
        self._calls: Counter[int] = Counter()

    def _variables(self) -> Json:
        names = {"add_generation_prompt", "continue_final_message", "reasoning_effort"}
        if self.body.reasoning_effort and "reasoning_effort" not in self._template:
            reason = "the model's chat template has no reasoning_effort"
            raise ApiError(400, reason, "reasoning_effort", "unsupported_parameter")
        return (
            self.body.model_dump(include=names, exclude_none=True) | self.body.chat_template_kwargs
        )

    def _forced_calls(self) -> Json | None:
        """The schema of an answer that must be calls."""
        choice, functions = self.body.tool_choice, [tool.function for tool in self.body.tools]
        if choice == "auto" and functions and self.schema() is not None:
            reason = "with response_format, tool_choice must be none, required or a function"
            raise ApiError(400, reason, "tool_choice")
        if choice == "auto" and any(function.strict for function in functions):
            reason = "a strict tool needs a tool_choice of required or a function"
            raise ApiError(400, reason, "tools", "unsupported_parameter")
        if choice in ("auto", "none"):
            return None
        if isinstance(choice, Tool):
            functions = [
                function for function in functions if function.name == choice.function.name
            ]
        if not functions:
            raise ApiError(400, "tool_choice asks for a tool that is not in tools", "tool_choice")
        call = {"anyOf": [_schema_of_call(function, at) for at, function in enumerate(functions)]}
        takes_several = choice == "required" and self.body.parallel_tool_calls
        return {"type": "array", "items": call, "minItems": 1} if takes_several else call

    def _choose_parser(
        self, prompt: list[int], tools: Sequence[Any], is_json: bool, is_forced: bool
    ) -> tuple[Callable[[], parsing.Parser], Collection[int]]:
        """With the special tokens that it must see."""
        tokenizer = self.engine.tokenizer
        if is_json:
            return parsing.ForcedCalls if is_forced else parsing.Parser, ()
        if template := getattr(tokenizer._tokenizer, "response_template", None):
            prefix = tokenizer._backend.decode(prompt, skip_special_tokens=False)
            return partial(
                parsing.Templated, template, prefix, tools
            ), tokenizer.special_ids.values()
        think = parsing.THINK[0]
        reasons = think in self._template or tokenizer._backend.token_to_id(think) is not None
        if not (reasons or tools):
            return parsing.Parser, ()
        end = tokenizer._backend.decode(prompt[-_OPENING_TOKENS:], skip_special_tokens=False)
        tags = [*parsing.THINK * reasons, *parsing.CALL * bool(tools)]
        return (
            partial(parsing.Tagged, reasons, reasons and end.rstrip().endswith(think), tools),
            [tokenizer.special_ids[tag] for tag in tags if tag in tokenizer.special_ids],
        )

    def whole(self, piece: Piece) -> Json:
        message = self._message(piece)
        for call in message.get("tool_calls", []):
            del call["index"]
        empty = {"role": "assistant", "content": None if "tool_calls" in message else ""}
        return self._choice(piece) | {"message": empty | message}

    def part(self, piece: Piece) -> Json:
        delta = self._message(piece)
        if piece.index not in self._begun:
            self._begun.add(piece.index)
            delta = {"role": "assistant", "content": ""} | delta
        return self._choice(piece) | {"delta": delta}

    def _message(self, piece: Piece) -> Json:
        message: Json = {}
        for name in ("reasoning_content", "content"):
            if text := "".join(str(value) for field, value in piece.found if field == name):
                message[name] = text
        if "reasoning_content" in message:  # Clients know one name or the other.
            message["reasoning"] = message["reasoning_content"]
        for _, call in piece.found:
            number = self._calls[piece.index]
            if isinstance(call, parsing.Call) and (self.body.parallel_tool_calls or number == 0):
                self._calls[piece.index] += 1
                message.setdefault("tool_calls", []).append(
                    {
                        "index": number,
                        "id": _new_call_id(),
                        "type": "function",
                        "function": call._asdict(),
                    }
                )
        return message

    def _choice(self, piece: Piece) -> Json:
        reason = piece.finish_reason
        content = [
            self._scored(token, logprob) | {"top_logprobs": [self._scored(*p) for p in top.items()]}
            for token, logprob, top in piece.logprobs
        ]
        return {
            "index": piece.index,
            "logprobs": {"content": content} if self.body.logprobs else None,
            "finish_reason": "tool_calls"
            if reason == "stop" and self._calls[piece.index]
            else reason,
        }

    def _scored(self, token: int, logprob: float) -> Json:
        text = self.spell(token)
        is_partial = "\ufffd" in text
        own = (
            self.engine._constraints.vocabulary.decode_bytes([token])
            if is_partial
            else text.encode()
        )
        return {"token": text, "logprob": logprob, "bytes": list(own)}
