"""How a request picks its tokens: the caller's options, over those of generation_config.json."""

import json
import operator
import secrets
import warnings
from collections.abc import Mapping, Sequence
from ctypes import c_float
from typing import Any, Protocol, TypedDict, cast

from kerf import capi, native
from kerf.errors import KerfError
from kerf.generation_config import GenerationConfig


class Array(Protocol):
    """A NumPy array or a torch tensor."""

    def tolist(self) -> Any: ...


Ids = Sequence[int] | Array


class Sampling(TypedDict, total=False):
    """Greedy unless there is a temperature. Prompt i of a batch samples with `seed + i`, and
    without a seed each request gets a fresh one."""

    max_new_tokens: int
    min_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    no_repeat_ngram_size: int
    logit_bias: Mapping[int, float]
    ignore_eos: bool
    stop_tokens: Ids
    stop: str | Sequence[str]
    json_schema: Mapping[str, Any]
    logprobs: bool
    top_logprobs: int
    score_from: int
    cache_salt: str


def _by_id(biases: Mapping[Any, float]) -> dict[int, float]:
    """JSON has only strings for keys."""
    try:
        return {int(k) if isinstance(k, str) else operator.index(k): v for k, v in biases.items()}
    except ValueError as error:
        raise KerfError(f"the keys of logit_bias are token ids: {error}") from None


def combine(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> Sampling:
    """An option that is None counts as not given."""
    if unknown := given.keys() - Sampling.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    both: dict[str, Any] = {"max_new_tokens": 256, **defaults}
    both |= {name: value for name, value in given.items() if value is not None}
    both["logit_bias"] = _by_id(defaults.get("logit_bias", {})) | _by_id(both.get("logit_bias", {}))
    stop = both.get("stop", [])
    both["stop"] = [stop] if isinstance(stop, str) else list(stop)
    if not all(isinstance(text, str) and text for text in both["stop"]):
        raise KerfError("stop takes strings that are not empty; for ids, use stop_tokens")
    # In the C API, 0 would mean the default.
    for name in ("max_new_tokens", "top_p", "repetition_penalty"):
        if c_float(min(both.get(name, 1), 1)).value == 0:
            raise KerfError(f"{name} must be above 0")
    if both.get("json_schema") is not None and both.get("ignore_eos"):
        raise KerfError(
            "ignore_eos cannot go with a JSON schema, since nothing may follow the value"
        )
    cuts = both.get("top_k") or both.get("top_p", 1) < 1 or both.get("min_p")
    if cuts and not both.get("temperature"):
        warnings.warn("top_k, top_p and min_p do nothing without a temperature", stacklevel=5)
    return cast(Sampling, both)


def request_options(
    prompt: Ids, index: int, sampling: Sampling, config: GenerationConfig
) -> capi.RequestOptions:
    """For prompt `index` of a batch, from the result of `combine`."""
    fields: dict[str, Any] = dict(sampling)
    del fields["stop"]
    fields["constrained"] = fields.pop("json_schema", None) is not None
    if salt := fields.pop("cache_salt", ""):
        fields["cache_salt"] = json.dumps(salt).encode()  # C would end it at a NUL.
    seed, biases = fields.pop("seed", None), fields.pop("logit_bias")
    ids, stops = native.int_array(prompt), native.int_array(fields.pop("stop_tokens", ()))
    pairs = map(capi.LogitBias, native.int_array(list(biases)), biases.values())
    rules = [
        capi.LogitRule(*rule[:-1], native.int_array(rule.after), len(rule.after))
        for rule in config.rules(
            len(ids), fields.pop("min_new_tokens"), fields["max_new_tokens"], stops[:]
        )
    ]
    return capi.RequestOptions(
        prompt=ids,
        prompt_length=len(ids),
        stop_tokens=stops,
        stop_token_count=len(stops),
        logit_bias=(capi.LogitBias * len(biases))(*pairs),
        logit_bias_count=len(biases),
        logit_rules=(capi.LogitRule * len(rules))(*rules),
        logit_rule_count=len(rules),
        seed=_seed_of(seed, index),
        **fields,
    )


def resampled(options: capi.RequestOptions, index: int, sampling: Sampling) -> capi.RequestOptions:
    """A copy for place `index` of the batch. It points into the original, which must outlive it."""
    copy = capi.RequestOptions.from_buffer_copy(options)
    copy.seed = _seed_of(sampling.get("seed"), index)
    return copy


def _seed_of(seed: int | None, index: int) -> int:
    return secrets.randbits(64) if seed is None else operator.index(seed) + index
