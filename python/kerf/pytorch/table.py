"""Which function translates each of PyTorch's ops."""

from collections.abc import Callable
from typing import Any

from kerf.pytorch.builder import Shape


class Call:
    """One use of an op. Its arguments are attributes, by their names in the op's schema, with the
    first as `x`; those that this overload lacks are None."""

    def __init__(
        self, op: str, arguments: dict[str, Any], results: list[tuple[Shape, str]]
    ) -> None:
        self.__dict__.update(arguments)
        self.op = op
        self.x: Any = next(iter(arguments.values()), None)
        self.shapes = [shape for shape, _ in results]
        self.result_shape, self.result_dtype = results[0] if results else ((), "")

    def __getattr__(self, name: str) -> Any:
        return None


def side_of(setting: Any, side: int, default: int) -> Any:
    """PyTorch takes one number for all sides."""
    return setting[side % len(setting)] if setting else default


# These only move the elements of their first argument, so a number's parts can take them alone.
MOVES = {
    "view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "permute",
    "transpose", "expand", "slice", "narrow", "select", "index", "index_select", "clone",
    "contiguous", "alias", "detach", "to", "_to_copy", "flip", "repeat", "repeat_interleave",
}  # fmt: skip
SPLITS = {"split", "split_with_sizes", "chunk", "unbind"}

# Takes a Builder. Returns a value, or a list in which None stands for a result that it cannot give.
Translator = Callable[[Any, Call], Any]

TRANSLATORS: dict[str, Translator] = {}
# Only for kerf.shard, since training leaves these to PyTorch's own kernels.
INFERENCE: dict[str, Translator] = {}


def translates(
    ops: str, table: dict[str, Translator] = TRANSLATORS
) -> Callable[[Translator], Translator]:
    """`ops` are names in torch.ops.aten, with spaces between them."""

    def register(translator: Translator) -> Translator:
        table.update(dict.fromkeys(ops.split(), translator))
        return translator

    return register
