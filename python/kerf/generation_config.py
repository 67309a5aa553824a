"""What a model's generation_config.json asks of every request, as transformers reads it."""

import math
import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kerf.errors import KerfError
from kerf.files import Snapshot

# Without the first, transformers takes the same keys from the second.
FILES = ["generation_config.json", "config.json"]
# Each key with the value at which it does nothing. The first change the logits in ways that the
# engine lacks. The second choose another search, which is the caller's choice, as sampling is.
_REFUSED = {
    "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None, "guidance_scale": 1, "watermarking_config": None,
}  # fmt: skip
_SEARCHES = {"num_beams": 1, "penalty_alpha": 0}
_FOREVER = 2**31 - 1


class Rule(NamedTuple):
    """As kerf_logit_rule."""

    token: int
    bias: float
    first: int
    last: int
    after: Sequence[int] = ()


def _ids(value: Any) -> list[int]:
    return [operator.index(id) for id in (value if isinstance(value, list) else [value])]


def _biased_sequences(config: Mapping[str, Any]) -> dict[tuple[int, ...], float]:
    ends = [[token] for token in _ids(config.get("eos_token_id", []))]
    banned = [ids for ids in config.get("bad_words_ids", []) if ids not in ends]
    banned += [[id] for id in config.get("suppress_tokens", [])]
    pairs = [*config.get("sequence_bias", []), *((ids, -math.inf) for ids in banned)]
    if not all(ids for ids, _ in pairs):
        raise ValueError("a sequence is empty")
    return {tuple(map(operator.index, ids)): float(bias) for ids, bias in pairs}


class GenerationConfig:
    """`defaults` has the options that a caller may override."""

    def __init__(self, files: Snapshot, vocab_size: int, end_tokens: Sequence[int]) -> None:
        name = next((name for name in FILES if name in files), "")
        config = {k: v for k, v in files.object(name).items() if v is not None} if name else {}
        origin, self._vocab_size, self._end_tokens = files.folder / name, vocab_size, end_tokens

        def among(idle: Mapping[str, Any]) -> str:
            return ", ".join(key for key in idle if config.get(key, idle[key]) != idle[key])

        if keys := among(_REFUSED):
            raise KerfError(f"{origin} sets {keys}, which Kerf cannot apply; remove that from it")
        if keys := among(_SEARCHES):
            warnings.warn(f"{origin} sets {keys}, but Kerf is greedy or samples", stacklevel=4)
        penalty = config.get("repetition_penalty", 1)
        if not (type(penalty) in (int, float) and 0 < penalty < math.inf):
            raise KerfError(f"{origin}: repetition_penalty must be a number above 0")
        for key in ("no_repeat_ngram_size", "min_length", "min_new_tokens"):
            if type(config.get(key, 0)) is not int:
                raise KerfError(f"{origin}: {key} must be a whole number")
        try:
            self._sequences = _biased_sequences(config)
            self._not_first = _ids(config.get("begin_suppress_tokens", []))
            self._first = _ids(config.get("forced_bos_token_id", []))
            self._last = _ids(config.get("forced_eos_token_id", []))
        except (TypeError, ValueError) as error:
            raise KerfError(
                f"{origin}: a list of biased, banned or forced tokens is not as transformers "
                f"writes it: {error}"
            ) from error
        # A server samples as the model's makers do, where the other interfaces are greedy.
        self.sampling: dict[str, Any] = {"temperature": 1.0} | {
            key: config[key] for key in ("temperature", "top_k", "top_p", "min_p") if key in config
        }
        if config.get("do_sample") is False:
            self.sampling["temperature"] = 0.0
        self._min_length: int = config.get("min_length", 0)
        self.defaults: dict[str, Any] = {
            "repetition_penalty": penalty,
            "no_repeat_ngram_size": max(config.get("no_repeat_ngram_size", 0), 0),
            "min_new_tokens": config.get("min_new_tokens"),
            "logit_bias": {
                ids[0]: bias
                for ids, bias in self._sequences.items()
                if len(ids) == 1 and 0 <= ids[0] < vocab_size
            },
        }

    def rules(
        self, prompt_length: int, least: int | None, most: int, stops: Sequence[int]
    ) -> list[Rule]:
        """For a request of `least` to `most` new tokens, with those stop tokens."""
        rules = self._rules(prompt_length, least, min(most, _FOREVER), [*self._end_tokens, *stops])
        return [rule for rule in rules if 0 <= rule.token < self._vocab_size]

    def _rules(
        self, prompt_length: int, least: int | None, most: int, ends: Sequence[int]
    ) -> Iterator[Rule]:
        for ids, bias in self._sequences.items():
            if len(ids) > 1:
                yield Rule(ids[-1], bias, len(ids) - prompt_length, _FOREVER, ids[:-1])
        least = self._min_length - prompt_length if least is None else least
        if least > 0:
            yield from (Rule(id, -math.inf, 0, min(least - 1, _FOREVER)) for id in ends)
        # A first token is forced only after a prompt of one token, and the last one goes before it.
        start = int(bool(self._first) and prompt_length == 1)
        if start and not (self._last and most == 1):
            yield from (Rule(id, math.inf, 0, 0) for id in self._first)
        yield from (Rule(id, math.inf, most - 1, most - 1) for id in self._last)
        yield from (Rule(id, -math.inf, start, start) for id in self._not_first)
