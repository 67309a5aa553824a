"""A module's weights in a folder of safetensors, under the names that they have there."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from kerf import hub
from kerf.errors import KerfError


def save_tensors(tensors: Mapping[str, torch.Tensor], file: Path) -> None:
    """safetensors refuses tensors that share memory, so those are copied."""
    own, seen = {}, set()
    for name, tensor in tensors.items():
        own[name] = tensor.detach().cpu().contiguous()
        if (address := own[name].untyped_storage().data_ptr()) in seen:
            own[name] = own[name].clone()
        seen.add(address)
    try:
        # It renames a private file into place, which would ignore the umask.
        file.touch()
        mode = file.stat().st_mode
        save_file(own, file)
        file.chmod(mode)
    except SafetensorError as error:
        raise OSError(str(error)) from error


def _is_of_transformers(module: torch.nn.Module) -> bool:
    utils = sys.modules.get("transformers.modeling_utils")
    return utils is not None and isinstance(module, utils.PreTrainedModel)


def _names_in_module(module: Any, stored: list[str]) -> list[str]:
    """As from_pretrained renames them. A tensor that it would also reshape keeps its name."""
    if not _is_of_transformers(module):
        return stored
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [r for r in get_model_conversion_mapping(module) if isinstance(r, WeightRenaming)]
    state, prefix = module.state_dict(), module.base_model_prefix
    renamed = [rename_source_key(name, renamings, [], prefix, state)[0] for name in stored]
    return [new if new in state else old for old, new in zip(stored, renamed, strict=True)]


def compute_buffer(module: Any, name: str) -> torch.Tensor | None:
    """Of a model on the meta device, as from_pretrained computes the buffers that are not saved."""
    path, _, own = name.rpartition(".")
    owners = [m for at, m in module.named_modules() if name.startswith(f"{at}." if at else "")]
    model = next(filter(_is_of_transformers, reversed(owners)), None)
    if model is None or own not in module.get_submodule(path)._buffers:
        return None
    holder = module.get_submodule(path)
    for owner in reversed(owners):  # A few are computed for a module further out.
        results = []
        for filling in (0, 1):  # They differ afterwards if nothing wrote the buffer.
            filled = {
                key: buffer if buffer is None else torch.full_like(buffer, filling, device="cpu")
                for key, buffer in holder._buffers.items()
            }
            with torch.no_grad(), torch.device("cpu"), mock.patch.dict(holder._buffers, filled):
                model._init_weights(owner)
                results.append(holder._buffers[own])
        if torch.equal(*results):
            return results[0]  # type: ignore[no-any-return]
    return None


class StoredWeights:
    def __init__(self, module: torch.nn.Module, folder: Path) -> None:
        self._module, self.folder = module, folder
        self._files: dict[str, Path] = {}
        hub.refuse_adapter(folder, str(folder))
        for file in hub.weight_files(folder):
            try:
                with safe_open(folder / file, "pt") as content:
                    self._files |= dict.fromkeys(content.keys(), folder / file)
            except (OSError, SafetensorError) as error:
                raise KerfError(f"{folder / file} cannot be read: {error}") from error
        # For each tensor of the module, by its id. One that is tied has several names.
        self._names: dict[int, list[str]] = defaultdict(list)
        self._state = module.state_dict(keep_vars=True)
        stored = list(self._files)
        for name, own in zip(stored, _names_in_module(module, stored), strict=True):
            if own in self._state:
                self._names[id(self._state[own])].append(name)
        # The tensors that are never saved, and so come from the module.
        self.unsaved: dict[str, torch.Tensor] = {}
        self._found: set[str] = set()

    def find(self, name: str, tensor: torch.Tensor) -> list[str]:
        """The names under which the module's tensor is stored."""
        if names := self._names.get(id(self._state.get(name))):
            return names
        # from_pretrained ignores a stored copy of a buffer that the model does not save.
        is_own = _is_of_transformers(self._module) and name in dict(self._module.named_buffers())
        if name in self._files and not is_own:
            self._found.add(name)
            return [name]
        if name in self._state:
            raise KerfError(f"the checkpoint in {self.folder} has no tensor {name}")
        values = compute_buffer(self._module, name) if tensor.is_meta else tensor
        if values is None:
            raise KerfError(
                f"{name} is not saved with the weights in {self.folder}, and has no values on the "
                "meta device; create that tensor on the CPU"
            )
        self.unsaved[name] = values
        return [name]

    def file_of(self, name: str) -> Path:
        return self._files[name]

    def refuse_scales(self) -> list[str]:
        """And adapters. Returns the tensors that the module has no place for, once all of its own
        have been found."""
        unused = sorted(self._files.keys() - self._found.union(*self._names.values()))
        for name in unused:
            if ".lora_" in name:
                raise KerfError(
                    f"{self._files[name]}: {name} belongs to an adapter that the module lacks; "
                    "merge it into the weights with PEFT's merge_and_unload"
                )
            weight = name.removesuffix("_inv").removesuffix("_scale")
            if weight != name and weight in self._files:
                raise KerfError(
                    f"{self._files[name]}: {name} holds scales that the module does not apply; "
                    "dequantise the weights, or run the folder with kerf.load"
                )
        return unused

    def check_unused(self) -> None:
        if unused := self.refuse_scales():
            more = f" and {len(unused) - 8} more" * (len(unused) > 8)
            names = ", ".join(unused[:8]) + more
            warnings.warn(f"the module does not use {names} of {self.folder}", stacklevel=4)

    def read(self, name: str) -> torch.Tensor:
        if name in self.unsaved:
            return self.unsaved[name]
        with safe_open(self._files[name], "pt") as content:
            tensor: torch.Tensor = content.get_tensor(name)
        return tensor
