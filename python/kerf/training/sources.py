"""Where a rank gets its first values: from the module, or for the meta device from a checkpoint."""

import hashlib
import re
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from kerf import hub
from kerf.errors import KerfError
from kerf.pytorch.stored import StoredWeights, compute_buffer
from kerf.training import boxes
from kerf.training.skeleton import copy_with, has_adapters, pretrained_parts

# What PEFT adds to the base model's names.
_WRAPPERS = re.compile(
    r"^base_model\.model\.|\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)"
)
_TYPES = ("F64", "F32", "BF16", "F16")


def _checksum(x: Tensor) -> int:
    words = x.detach().reshape(-1).contiguous().view(torch.uint8)
    # In parts, since a sum widens all of its operand first.
    parts = (words if len(words) % 4 else words.view(torch.int32)).split(1 << 20)
    return hash(tuple(int(part.sum()) for part in parts))


def _sample(file: Path) -> str:
    size, digest = file.stat().st_size, hashlib.sha1()
    with file.open("rb") as content:
        for part in range(16):
            content.seek(size * part // 16)
            digest.update(content.read(1 << 16))
    return f"{size} {digest.hexdigest()}"


def _with_adapters(module: nn.Module, seed: int) -> Any:
    """A copy whose adapters have values, as PEFT initialises them."""
    module = copy_with(module, lambda _, x: x.detach())
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for part in module.modules():
            for name in (
                getattr(part, "lora_A", ()) if hasattr(part, "reset_lora_parameters") else ()
            ):
                how = module.peft_config[name].init_lora_weights
                if part.lora_A[name].weight.is_meta and how in (True, "gaussian"):
                    part.lora_A[name].to_empty(device="cpu")
                    part.lora_B[name].to_empty(device="cpu")
                    part.reset_lora_parameters(name, how)
    return module


class Source:
    def __init__(self, module: nn.Module, weights: Any, seed: int) -> None:
        tensors = [*module.parameters(), *module.buffers()]
        self._is_hollow = any(x.is_meta for x in tensors)
        if weights is not None and not self._is_hollow:
            raise KerfError("weights= is for a module on the meta device, and this one has values")
        if weights is None and any(x.is_meta for x in module.parameters()):
            raise KerfError("the module is on the meta device; name its checkpoint with weights=")
        self.folder = None if weights is None else hub.resolve(weights, with_weights=True)
        self._module = (
            _with_adapters(module, seed) if self._is_hollow and has_adapters(module) else module
        )
        self._tensors = dict(self._module.named_parameters()) | dict(self._module.named_buffers())

    @cached_property
    def _base(self) -> Any:
        """The module whose names the checkpoint has."""
        return (
            copy_with(self._module, lambda _, x: x.detach()).unload()
            if has_adapters(self._module)
            else self._module
        )

    @cached_property
    def _saved(self) -> set[str]:
        return set(self._base.state_dict())

    @cached_property
    def _stored(self) -> StoredWeights:
        assert self.folder
        return StoredWeights(self._base, self.folder)

    @cached_property
    def _converted(self) -> Any:
        from kerf.language.weights import Checkpoint, Weights

        assert self.folder
        return Weights(self._base, Checkpoint(self.folder))

    def digests(self) -> dict[str, Any]:
        """By what people would call them. Ranks with the same values have the same."""
        files = hub.weight_files(self.folder) if self.folder else []
        own: dict[str, Any] = {
            name: _checksum(x) for name, x in self._tensors.items() if not x.is_meta
        }
        return own | {
            file: _sample(self.folder / file)
            for file in files
            if self.folder and (self.folder / file).exists()
        }

    def read(self, name: str, box: boxes.Box) -> Tensor:
        """It may share its memory with the module or a file."""
        x = self._tensors[name].detach()
        if not x.is_meta:
            return boxes.select(x, box)
        plain = _WRAPPERS.sub("", name) if has_adapters(self._module) else name
        if plain not in self._saved and (values := compute_buffer(self._base, plain)) is not None:
            return values
        if self.folder is None:
            raise KerfError(f"{name} is on the meta device; name its checkpoint with weights=")
        is_pretrained = next(pretrained_parts(self._base), None) is self._base
        if is_pretrained and (whole := self._converted.load(plain, _TYPES)) is not None:
            return boxes.select(self._checked(name, whole), box)
        stored = self._stored.find(plain, x)[0]
        with safe_open(self._stored.file_of(stored), "pt") as content:
            return self._read_box(name, content.get_slice(stored), box)

    def _checked(self, name: str, stored: Any) -> Any:
        wanted = self._tensors[name]
        is_slice = not torch.is_tensor(stored)
        if is_slice and wanted.is_floating_point() and stored.get_dtype() not in _TYPES:
            raise KerfError(
                f"{self.folder} has {name} as {stored.get_dtype()}, and training needs weights "
                "that are not quantised"
            )
        if (shape := [*(stored.get_shape() if is_slice else stored.shape)]) != [*wanted.shape]:
            raise KerfError(
                f"{self.folder} gives {name} the shape {shape}, but the module needs "
                f"{[*wanted.shape]}"
            )
        return stored

    def _read_box(self, name: str, stored: Any, box: boxes.Box) -> Tensor:
        self._checked(name, stored)
        result = torch.empty([*map(boxes.size_of, box)], dtype=self._tensors[name].dtype)
        sides = product(*box)
        for runs, (_, place) in zip(sides, boxes.blocks_of(box, box), strict=True):
            result[place] = stored[tuple(slice(*run) for run in runs) or ...]
        return result

    def check_unused(self) -> None:
        if self.folder:
            self._stored.refuse_scales()
