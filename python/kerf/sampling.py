"""How a request picks its tokens: the caller's options, over those of generation_config.json."""

import math
import operator
import secrets
import warnings
from collections.abc import Mapping, Sequence
from ctypes import c_float
from typing import Any, Protocol, TypedDict, cast

from kerf import capi, native
from kerf.errors import KerfError
from kerf.files import Snapshot

# Without the first, transformers takes the same keys from the second.
FILES = ["generation_config.json", "config.json"]
# The other keys that change transformers' greedy choice, with the values at which they do not.
_UNAPPLIED = {
    "begin_suppress_tokens": [], "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None, "forced_bos_token_id": None,
    "forced_eos_token_id": None, "guidance_scale": 1, "min_length": 0, "min_new_tokens": 0,
    "num_beams": 1, "penalty_alpha": 0, "watermarking_config": None,
}  # fmt: skip


class Array(Protocol):
    """A NumPy array or a torch tensor."""

    def tolist(self) -> Any: ...


Ids = Sequence[int] | Array


class Sampling(TypedDict, total=False):
    """Greedy unless there is a temperature. Prompt i of a batch samples with `seed + i`, and
    without a seed each request gets a fresh one."""

    max_new_tokens: int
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


def _read_biases(config: Mapping[str, Any], skipped: list[str]) -> dict[int, float]:
    """Appends to `skipped` the keys that have sequences of several tokens."""
    end = config.get("eos_token_id")
    ends = [[token] for token in (end if isinstance(end, list) else [end])]
    lists = {
        "sequence_bias": config.get("sequence_bias") or [],
        "bad_words_ids": [
            (ids, -math.inf) for ids in config.get("bad_words_ids") or [] if ids not in ends
        ],
        "suppress_tokens": [([id], -math.inf) for id in config.get("suppress_tokens") or []],
    }
    biases: dict[int, float] = {}
    for key, pairs in lists.items():
        biases |= {operator.index(ids[0]): float(bias) for ids, bias in pairs if len(ids) == 1}
        skipped += [key] * any(len(ids) != 1 for ids, _ in pairs)
    return biases


def read_defaults(files: Snapshot, vocab_size: int) -> Sampling:
    """The model's penalties. Whether and how to sample is always the caller's choice."""
    name = next((name for name in FILES if name in files), None)
    if name is None:
        return {}
    config = {key: value for key, value in files.object(name).items() if value is not None}
    skipped = [key for key, idle in _UNAPPLIED.items() if config.get(key, idle) != idle]
    penalty, ngram = config.get("repetition_penalty", 1), config.get("no_repeat_ngram_size", 0)
    if not (type(penalty) in (int, float) and 0 < penalty < math.inf):
        raise KerfError(f"{files.folder / name}: repetition_penalty must be a number above 0")
    if type(ngram) is not int:
        raise KerfError(f"{files.folder / name}: no_repeat_ngram_size must be a whole number")
    try:
        biases = _read_biases(config, skipped)
    except (TypeError, ValueError) as error:
        raise KerfError(
            f"{files.folder / name}: sequence_bias, bad_words_ids or suppress_tokens is not a list "
            f"as transformers writes it: {error}"
        ) from error
    if skipped:
        message = f"{files.folder / name} sets {', '.join(skipped)}, which Kerf does not apply"
        warnings.warn(message, stacklevel=4)
    return {
        "repetition_penalty": penalty,
        "no_repeat_ngram_size": max(ngram, 0),
        "logit_bias": {id: bias for id, bias in biases.items() if 0 <= id < vocab_size},
    }


def _by_id(biases: Mapping[Any, float]) -> dict[int, float]:
    """JSON has only strings for keys."""
    try:
        return {int(k) if isinstance(k, str) else operator.index(k): v for k, v in biases.items()}
    except ValueError as error:
        raise KerfError(f"the keys of logit_bias are token ids: {error}") from None


def combine(defaults: Sampling, given: Mapping[str, Any]) -> Sampling:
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
    cuts = both.get("top_k") or both.get("top_p", 1) < 1 or both.get("min_p")
    if cuts and not both.get("temperature"):
        warnings.warn("top_k, top_p and min_p do nothing without a temperature", stacklevel=5)
    return cast(Sampling, both)


def request_options(prompt: Ids, index: int, sampling: Sampling) -> capi.RequestOptions:
    """For prompt `index` of a batch, from the result of `combine`."""
    fields: dict[str, Any] = dict(sampling)
    del fields["stop"]
    seed, biases = fields.pop("seed", None), fields.pop("logit_bias")
    ids, stops = native.int_array(prompt), native.int_array(fields.pop("stop_tokens", ()))
    pairs = map(capi.LogitBias, native.int_array(list(biases)), biases.values())
    return capi.RequestOptions(
        prompt=ids,
        prompt_length=len(ids),
        stop_tokens=stops,
        stop_token_count=len(stops),
        logit_bias=(capi.LogitBias * len(biases))(*pairs),
        logit_bias_count=len(biases),
        seed=secrets.randbits(64) if seed is None else operator.index(seed) + index,
        **fields,
    )
