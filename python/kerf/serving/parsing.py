"""Splits an answer into its reasoning, its content and its tool calls, as it comes."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from transformers.utils.chat_parsing.response_parser import ResponseParser

THINK, CALL = ("<think>", "</think>"), ("<tool_call>", "</tool_call>")
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.S)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?((?:(?!<parameter=).)*?)\n?</parameter>", re.S)


class Call(NamedTuple):
    name: str
    arguments: str
    """As JSON."""


class Found(NamedTuple):
    field: str
    """One of "content", "reasoning_content" and "tool_calls"."""
    value: str | Call


def _call_of(value: Any) -> Call:
    """Raises if it is none."""
    function = value.get("function", value)
    arguments = function.get("arguments", function.get("parameters", {}))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(function["name"], str) and isinstance(arguments, dict)):
        raise ValueError("no call")
    return Call(function["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False))


def _calls_in(value: Any) -> list[Found]:
    """Raises unless all are calls."""
    listed = value if isinstance(value, list) and value else [value]
    return [Found("tool_calls", _call_of(each)) for each in listed]


def _may_be_text(schema: Mapping[str, Any], text: str, root: Mapping[str, Any]) -> bool:
    if reference := schema.get("$ref"):
        return _may_be_text(reduce(getitem, reference.split("/")[1:], root), text, root)
    options = [*schema.get("anyOf", []), *schema.get("oneOf", []), *schema.get("allOf", [])]
    return (
        "string" in schema.get("type", "")
        or text in [*schema.get("enum", []), schema.get("const")]
        or any(_may_be_text(option, text, root) for option in options)
    )


class Parser:
    """For an answer that is all content."""

    def feed(self, text: str) -> Iterable[Found]:
        return [Found("content", text)] if text else []

    def finish(self) -> Iterable[Found]:
        return []


class ForcedCalls(Parser):
    """For an answer that a schema has made a call, or a list of them."""

    def __init__(self) -> None:
        self._pieces: list[str] = []

    def feed(self, text: str) -> Iterable[Found]:
        self._pieces.append(text)
        return []

    def finish(self) -> Iterable[Found]:
        text = "".join(self._pieces)
        with suppress(ValueError):
            return _calls_in(json.loads(text))
        return [Found("content", text)]  # Its tokens ran out.


class Templated(Parser):
    """By one of transformers' response templates. After a failure, the rest is content."""

    def __init__(self, template: Any, prefix: str, tools: Sequence[Any]) -> None:
        self._parser: ResponseParser | None = ResponseParser(template, prefix, tools=list(tools))
        # The text since the last piece that was given out.
        self._held = ""
        self._streamed: set[str] = set()

    def feed(self, text: str) -> Iterable[Found]:
        self._held += text
        return self._parse(lambda parser: parser.feed(text))

    def finish(self) -> Iterable[Found]:
        return self._parse(lambda parser: parser.finalize()[1])

    def _parse(self, step: Callable[[ResponseParser], Iterable[Any]]) -> Iterable[Found]:
        held = self._held
        with suppress(Exception):  # A template's parsers may raise anything.
            if self._parser:
                return list(self._translate(step(self._parser)))
        self._held, self._parser = "", None
        return super().feed(held)

    def _translate(self, events: Iterable[Mapping[str, Any]]) -> Iterator[Found]:
        for event in events:
            field = {"thinking": "reasoning_content"}.get(event["field"], event["field"])
            closes = event["type"] == "region_close"
            if field == "tool_calls":
                found = self._calls(event["value"]) if closes else []
            elif field not in ("content", "reasoning_content"):
                found = []
            elif event["type"] == "region_chunk" and not event["dirty"]:
                found = [Found(field, event["text"])]
                self._streamed.add(field)
            else:
                is_new = closes and field not in self._streamed and event["value"]
                found = [Found(field, str(event["value"]))] if is_new else []
            for _, value in found:
                self._held = (
                    self._held.partition(value)[2] if value and isinstance(value, str) else ""
                )
            yield from found

    def _calls(self, value: Any) -> list[Found]:
        return _calls_in(value)


class Tagged(Templated):
    """By the tags that many models share. `is_thinking` says that the prompt opened the first."""

    def __init__(self, reasons: bool, is_thinking: bool, tools: Sequence[Any]) -> None:
        text = {"content": "text", "content_args": {"strip": False}}
        fields: dict[str, Any] = {"content": text}
        if reasons:
            fields["reasoning_content"] = text | {
                "open_pattern": rf"\A\s*{THINK[0]}\s*",
                "close_pattern": rf"\s*{THINK[1]}\s*",
            }
        if tools:
            fields["tool_calls"] = text | {
                "open_pattern": rf"\s*{CALL[0]}",
                "close_pattern": rf"{CALL[1]}\s*",
                "repeats": True,
            }
        super().__init__({"start_anchor": "\0", "fields": fields}, "", ())
        self._schemas = {
            tool["function"]["name"]: tool["function"].get("parameters") for tool in tools
        }
        if is_thinking:
            self.feed(THINK[0])

    def _calls(self, value: Any) -> list[Found]:
        function = _FUNCTION.fullmatch(value)
        if not function or _PARAMETER.sub("", function[2]).strip():
            return _calls_in(json.loads(value))
        name, pairs = function[1], _PARAMETER.findall(function[2])
        return _calls_in(
            {"name": name, "arguments": {k: self._typed(name, k, v) for k, v in pairs}}
        )

    def _typed(self, function: str, parameter: str, text: str) -> Any:
        """This form writes a string without quotes, so only its schema tells it from JSON."""
        with suppress(AttributeError, KeyError, RecursionError, TypeError, ValueError):
            root = self._schemas[function]
            if not _may_be_text(root["properties"][parameter], text, root):
                return json.loads(
                    {"True": "true", "False": "false", "None": "null"}.get(text, text)
                )
        return text
