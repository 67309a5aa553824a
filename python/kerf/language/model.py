"""Builds a model from its config, with no memory for the weights, and exports it."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch.export import Dim, ExportedProgram

from kerf.errors import KerfError
from kerf.language import hooks, indexer, recurrent
from kerf.language.quirks import apply_quirks
from kerf.language.refusals import EarlyRefusals, explaining
from kerf.language.repeats import Repeats
from kerf.pytorch.export import decompose, sizes_stay_free
from kerf.pytorch.stored import compute_buffer
from kerf.pytorch.table import Translator

# What the export calls the model.
PREFIX = "inner."
_DEFAULT_CONTEXT, _MAX_LAYERS = 4096, 4096


def read_config(settings: Mapping[str, Any], origin: Path) -> Any:
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        hint = "Kerf never runs the code in a model repository"
        raise KerfError(
            f"{origin}: model_type is {kind!r}, which transformers {transformers.__version__} does "
            f"not have; {hint if 'auto_map' in settings else 'upgrade it'}"
        )
    with explaining(f"{origin} is no config that transformers accepts"):
        plain = {key: value for key, value in settings.items() if key != "quantization_config"}
        own = transformers.CONFIG_MAPPING[kind]
        config = own.from_dict(own._decode_special_floats(plain))
        layers = getattr(config.get_text_config(), "num_hidden_layers", 0)
    if config.is_encoder_decoder:
        raise KerfError(f"{origin}: {kind} has an encoder and a decoder; run it with kerf.shard")
    if isinstance(layers, int) and layers > _MAX_LAYERS:
        raise KerfError(f"{origin}: the model has {layers} layers, and the limit is {_MAX_LAYERS}")
    return config


def context_length(config: Any) -> int:
    text = config.get_text_config()
    stated = (getattr(text, key, None) for key in ("max_position_embeddings", "max_seq_len"))
    length: int = next((own for own in stated if own and own > 0), _DEFAULT_CONTEXT)
    # People add these two to a config and leave its length, as model cards tell them to.
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("linear", "yarn") and rope.get("factor"):
        trained = rope.get("original_max_position_embeddings") or length
        length = max(length, int(rope["factor"] * trained))
    return min(length, 2**31 - 1)


def _build_part(from_config: Any, text: Any, config: Any, **settings: Any) -> Any:
    """A tower for images or sound never runs, so the packages that it needs may be missing."""
    try:
        return from_config(config, **settings)
    except ImportError:
        if config.model_type == text.model_type:
            raise
        return torch.nn.Module()


def build(config: Any, dtype: torch.dtype) -> Any:
    """On the meta device. A model that also takes images is its language model without them."""
    takes_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not takes_images and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise KerfError(f"{config.model_type} is no causal language model; run it with kerf.shard")
    factory: Any = (
        transformers.AutoModelForImageTextToText
        if takes_images
        else transformers.AutoModelForCausalLM
    )
    part_of = partial(_build_part, transformers.AutoModel.from_config, config.get_text_config())
    with (
        explaining(f"transformers cannot build this {config.model_type}"),
        torch.device("meta"),
        mock.patch.object(transformers.AutoModel, "from_config", part_of),
    ):
        model = factory.from_config(
            config, dtype=dtype, attn_implementation="eager", experts_implementation="eager",
            trust_remote_code=False,
        )  # fmt: skip
        hooks.install(model)
    return model.eval()


def _move_to_cpu(model: Any) -> None:
    """Each stored tensor becomes one element that is repeated, and the other buffers get values.
    On the meta device, the constants in the model's code would have none."""
    stored = model.state_dict().keys()
    wide = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    changes: list[tuple[dict[str, Any], str, torch.Tensor]] = []
    for path, module in model.named_modules():
        for kind in (module._parameters, module._buffers):
            for name, tensor in kind.items():
                full = f"{path}.{name}" if path else name
                if tensor is not None and full in stored:
                    is_wide = tensor.is_floating_point() and any(part in full for part in wide)
                    hollow = torch.zeros((), dtype=torch.float32 if is_wide else tensor.dtype)
                    hollow = hollow.expand(tensor.shape)
                    if kind is module._parameters:
                        hollow = torch.nn.Parameter(hollow, requires_grad=False)
                    changes.append((kind, name, hollow))
                elif tensor is not None and tensor.is_meta:
                    computed = compute_buffer(model, full)
                    changes.append((kind, name, tensor if computed is None else computed))
    # Only now, since computing a buffer also initialises the weights beside it.
    for kind, name, tensor in changes:
        kind[name] = tensor


def _nothing(*_: Any) -> None:
    pass


class _Logits(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module, longest: int) -> None:
        super().__init__()
        self.inner, self.longest = inner, longest

    def forward(self, ids: torch.Tensor) -> Any:
        # Gradients are off already, and the export rewrites its whole graph for each such region.
        unmarked = mock.patch.multiple(torch.no_grad, __enter__=_nothing, __exit__=_nothing)
        with EarlyRefusals(ids.shape[1], self.longest), unmarked:
            return self.inner(input_ids=ids, use_cache=False, return_dict=True).logits


@contextmanager
def marking_state(model: torch.nn.Module) -> Iterator[None]:
    """Replaces those functions of the model's code that mix tokens outside its attention."""
    with ExitStack() as stack:
        for code in {sys.modules[type(part).__module__] for part in model.modules()}:
            marks = recurrent.FUNCTIONS | indexer.functions_for(code)
            for name in marks.keys() & vars(code).keys():
                stack.enter_context(mock.patch.object(code, name, marks[name]))
        yield


def trace(model: Any, context: int, translators: Mapping[str, Translator]) -> ExportedProgram:
    """Of one request of any length, with no cache. It uses the model up."""
    # A table that is as long as the context may be cut only to less.
    length = Dim("tokens", min=2, max=max(context - 1, 3))
    ids = torch.zeros(1, min(7, length.max), dtype=torch.int64)
    explained = explaining("torch.export cannot trace the model", model)
    with explained, torch.no_grad(), sizes_stay_free(), marking_state(model):
        _move_to_cpu(model)
        apply_quirks(model)
        Repeats(model)
        program = torch.export.export(
            _Logits(model, length.max), (ids,), dynamic_shapes=[{1: length}]
        )
        program = decompose(program, translators)
        # Regions without gradients or autocast are graphs of their own until it is traced again.
        return (
            program.run_decompositions({}) if program.graph.find_nodes(op="get_attr") else program
        )
