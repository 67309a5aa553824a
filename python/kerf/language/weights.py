"""Which stored tensors make up each weight of a model, by transformers' own mapping of names."""

import copy
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from kerf import hub
from kerf.errors import KerfError
from kerf.language.quirks import CONVERSIONS, expert_conversions
from kerf.language.tokens import Deinterleaved
from kerf.pytorch.builder import Builder, UnsupportedError, Value, quoted, spliced
from kerf.pytorch.reshaping import reshape

# The endings under which codes stand for a weight, as in namesOfCodes in Encoding.cpp.
_CODES = {".qweight": ".weight", "_packed": "", "_blocks": ""}
# The types that may hold several codes, so that their shapes are not the weights'.
_PACKING = ("I32", "U8")


def _name_of_weight(codes: str) -> str:
    ending = next((own for own in _CODES if codes.endswith(own)), None)
    return codes.removesuffix(ending) + _CODES[ending] if ending else codes


class Checkpoint:
    """The shapes and types of a folder's tensors. Codes have the name of their weight."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.types: dict[str, str] = {}
        self._files: dict[str, Path] = {}
        hub.refuse_adapter(folder, str(folder))
        for file in hub.weight_files(folder):
            with safe_open(folder / file, "pt") as content:
                for name in content.keys():  # noqa: SIM118 (it is no mapping)
                    header = content.get_slice(name)
                    if header.get_dtype() in _PACKING:
                        name = _name_of_weight(name)  # noqa: PLW2901
                    self.shapes[name] = tuple(header.get_shape())
                    self.types[name], self._files[name] = header.get_dtype(), folder / file

    def main_type(self) -> str:
        """The type of floats that most elements are stored in."""
        elements = dict.fromkeys(["F32", "BF16", "F16"], 0)
        for name, kind in self.types.items():
            if kind in elements:
                elements[kind] += math.prod(self.shapes[name])
        return max(elements, key=elements.__getitem__)

    def read(self, name: str) -> torch.Tensor:
        with safe_open(self._files[name], "pt") as content:
            tensor: torch.Tensor = content.get_tensor(name)
        return tensor

    def are_equal(self, first: str, second: str) -> bool:
        if self.shapes[first] != self.shapes[second] or self.types[first] != self.types[second]:
            return False
        with (
            safe_open(self._files[first], "pt") as one,
            safe_open(self._files[second], "pt") as other,
        ):
            parts = [slice(at, at + 1024) for at in range(0, self.shapes[first][0], 1024)]
            return all(
                torch.equal(one.get_slice(first)[at], other.get_slice(second)[at]) for at in parts
            )


def _deinterleave(b: Builder, stored: Value, dim: int) -> Value:
    pairs = reshape(b, stored, spliced(stored.shape, dim, [stored.shape[dim] // 2, 2]))
    order = [*range(dim), dim + 1, dim, *range(dim + 2, pairs.rank)]
    result = reshape(b, b.transpose(pairs, order), stored.shape)
    return Deinterleaved(result.name, result.shape, result.dtype, stored, dim)


def _stack_name(names: list[str]) -> str:
    """With {} in the place where the names count from 0."""
    for number in reversed([*re.finditer(r"(?<=\.)0(?=\.|$)", names[0])]):
        before, after = names[0][: number.start()], names[0][number.end() :]
        if names == [f"{before}{index}{after}" for index in range(len(names))]:
            return f"{before}{{}}{after}"
    raise UnsupportedError(f"that stacks {names[0]} with tensors of other names")


def _rename(
    model: Any, mapping: list[Any], state: dict[str, Any], stored: str
) -> tuple[str, str | None]:
    """The model's name for a stored tensor, and the pattern of the conversion that it goes into."""
    renamings = [own for own in mapping if isinstance(own, loading.WeightRenaming)]
    converters = [own for own in mapping if isinstance(own, loading.WeightConverter)]
    rest = (model.base_model_prefix, state)
    found: tuple[str, str | None] = loading.rename_source_key(stored, renamings, converters, *rest)
    if found[0] not in state and stored in state:
        found = loading.rename_source_key(stored, [], [], *rest)
    return found


class Weights:
    """Without a checkpoint, the names are those that save_pretrained would write."""

    def __init__(self, model: Any, checkpoint: Checkpoint | None) -> None:
        self._model, self._checkpoint = model, checkpoint
        self._state = state = model.state_dict(keep_vars=True)
        self._saved_names = partial(loading.revert_weight_conversion, model)
        self._tied: dict[int, list[str]] = defaultdict(list)
        for name, tensor in state.items():
            self._tied[id(tensor)].append(name)
        mapping = get_model_conversion_mapping(model)
        if checkpoint and (own := expert_conversions(model, checkpoint.shapes)):
            model._weight_conversions = mapping = [*mapping, *own]
        self._rename = partial(_rename, model, mapping, state)
        self._shapes = dict(checkpoint.shapes) if checkpoint else self._saved_shapes()
        # By the name of its first result: a conversion, and each of its inputs' stored names.
        self._inputs: dict[str, dict[str | None, list[str]]] = defaultdict(dict)
        self._converters: dict[str, tuple[Any, list[str]]] = {}
        self._map_names(mapping)
        if checkpoint:
            self._unpack_shapes([own for own, kind in checkpoint.types.items() if kind in _PACKING])

    def _saved_shapes(self) -> dict[str, tuple[int, ...]]:
        saved = self._saved_names(dict(self._state))
        return {name: tuple(tensor.shape) for name, tensor in saved.items()}

    def _unpack_shapes(self, packed: list[str]) -> None:
        """What a conversion joins has the shape that save_pretrained would give it."""
        if self._converters and packed:
            shapes = {self._rename(name): shape for name, shape in self._saved_shapes().items()}
            self._shapes |= {
                own: shapes.get(self._rename(own), self._shapes[own]) for own in packed
            }

    def _map_names(self, mapping: list[Any]) -> None:
        converters = [own for own in mapping if isinstance(own, loading.WeightConverter)]
        by_pattern = {pattern: own for own in converters for pattern in own.source_patterns}
        for stored in sorted(self._shapes, key=loading.dot_natural_key):
            name, pattern = self._rename(stored)
            if name not in self._state:
                continue
            self._inputs[name].setdefault(pattern, []).append(stored)
            if pattern is not None:
                targets = by_pattern[pattern].target_patterns
                results = [name.replace(targets[0], target) for target in targets]
                self._converters |= dict.fromkeys(results, (by_pattern[pattern], results))

    def __contains__(self, name: str) -> bool:
        return name in self._state

    def emit(self, b: Builder, name: str, dtype: str) -> Value:
        """The module's tensor `name`."""
        shape = tuple(self._state[name].shape)
        tied = self._tied[id(self._state[name])]
        name = next(
            (own for own in (name, *tied) if own in self._converters or own in self._inputs), name
        )
        if name in self._converters:
            result = self._convert(b, name, dtype)
            if result.shape != shape:
                raise KerfError(
                    f"the checkpoint gives {name} the shape {list(result.shape)}, but the model "
                    f"needs {list(shape)}"
                )
            return result
        if name not in self._inputs:
            where = f" in {self._checkpoint.folder}" if self._checkpoint else ""
            raise KerfError(f"the checkpoint{where} has no tensor {name}")
        names = [self._inputs[own][None][-1] for own in tied if None in self._inputs.get(own, ())]
        # As in transformers, stored tensors that differ are not tied, whatever the config says.
        if self._checkpoint and not all(
            self._checkpoint.are_equal(names[0], own) for own in names[1:]
        ):
            names = self._inputs[name][None][-1:]
        elif len(tied) > 1:
            # The weights that are given at load may have it under another name, or under both.
            others = [saved for own in tied for saved in self._saved_names({own: self._state[own]})]
            names = list(dict.fromkeys([*names, *others, *tied]))
        return self._read(b, names, shape, dtype)

    def load(self, name: str, types: Sequence[str]) -> torch.Tensor | None:
        """The module's tensor `name`, if transformers makes it from others, which have `types`."""
        if name not in self._converters or not (checkpoint := self._checkpoint):
            return None
        converter, results = self._converters[name]
        own = copy.deepcopy(converter)
        for pattern, group in self._inputs[results[0]].items():
            for stored in group:
                if checkpoint.types[stored] not in types:
                    raise KerfError(
                        f"{checkpoint.folder} has {stored} as {checkpoint.types[stored]}, not as "
                        "floats"
                    )
                own.add_tensor(results[0], stored, pattern, partial(checkpoint.read, stored))
        made = own.convert(results[0], self._model, self._model.config)[name]
        return made[0] if isinstance(made, list) else made  # type: ignore[no-any-return]

    def _read(
        self,
        b: Builder,
        names: list[str],
        shape: tuple[int, ...],
        dtype: str,
        *,
        stacked: bool = False,
    ) -> Value:
        attributes = ["stacked"] * stacked
        first, *others = [_stack_name(names)] if stacked else names
        if others:
            attributes.append(f"aliases = [{', '.join(map(quoted, others))}]")
        b.location = quoted(first)
        return b.emit(f"weight {quoted(first)} {{{', '.join(attributes)}}} : $result", shape, dtype)

    def _convert(self, b: Builder, name: str, dtype: str) -> Value:
        converter, results = self._converters[name]
        inputs, steps = self._inputs[results[0]], list(converter.operations)
        stacked = type(steps[0]) is loading.MergeModulelist and steps[0].dim == 0
        read = partial(self._read, b, dtype=dtype, stacked=stacked)
        parts = [
            read(group, (len(group),) * stacked + self._shapes[group[0]])
            for pattern in converter.source_patterns
            if pattern in inputs
            for group in ([inputs[pattern]] if stacked else [[one] for one in inputs[pattern]])
        ]
        for step in steps[stacked:]:
            x, kind = parts[0], type(step)
            if kind is loading.Concatenate:
                parts = [b.concat(parts, step.dim % x.rank)]
            elif kind is loading.Transpose and len(parts) == 1:
                order = list(range(x.rank))
                order[step.dim0], order[step.dim1] = order[step.dim1], order[step.dim0]
                stays = step.check_dims and x.shape == tuple(self._state[name].shape)
                parts = [x if stays else b.transpose(x, order)]
            elif kind in (loading.Chunk, loading.Split) and len(parts) == 1 and step is steps[-1]:
                sizes = [self._state[own].shape[step.dim] for own in results]
                parts = b.split(x, step.dim % x.rank, sizes)
            elif (
                kind is loading.Interleave and len(parts) == 1 and x.rank == 3 and not step.inverse
            ):
                parts = [_deinterleave(b, x, step.dim % x.rank)]
            elif (own := CONVERSIONS.get(kind.__name__)) and len(parts) == own[0]:
                parts = [own[1](b, tuple(self._state[name].shape), *parts)]
            else:
                raise UnsupportedError(f"of a weight that transformers makes by {kind.__name__}")
        return parts[results.index(name)]
