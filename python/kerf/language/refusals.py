"""Says which op of a model, in which module, keeps Kerf from serving it."""

import io
import logging
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

import sympy
import torch
from torch.overrides import TorchFunctionMode

from kerf.errors import KerfError
from kerf.pytorch.builder import UnsupportedError

# From a part of the reason to the nearest thing that works.
_ADVICE = {
    "see later ones": "kerf.shard runs such a model as an encoder, with no cache",
    "mask or bias": "If the model rounds its ALiBi to 16 bits, give that type as --dtype",
    "": "docs/models.md lists the architectures that work",
}


def refusal(ops: str) -> KerfError:
    """`ops` has a line for each, which starts with a line break."""
    advice = next(text for part, text in _ADVICE.items() if part in ops)
    return KerfError(f"Kerf cannot serve this model, because of:{ops}\n{advice}")


def _module_in(error: Exception, model: torch.nn.Module | None) -> str:
    """The innermost one that was running."""
    paths = {id(own): path for path, own in model.named_modules()} if model else {}
    running = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = [own for own in running if isinstance(own, torch.nn.Module)]
    names = [paths.get(id(own)) if model else type(own).__name__ for own in modules]
    return next(filter(None, reversed(names)), "the model itself")


@contextmanager
def explaining(what: str, model: torch.nn.Module | None = None) -> Iterator[None]:
    """transformers' code may raise anything, and it prints advice that is not for Kerf's users."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    except KerfError:
        raise
    except UnsupportedError as error:
        raise refusal(f"\n  {error}: in {_module_in(error, model)}") from error
    except torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode as error:
        place = _module_in(error, model)
        raise refusal(f"\n  a branch or a size that depends on values: in {place}") from error
    except Exception as error:
        summary = " ".join(str(error).split()[:50])
        place = f", in {_module_in(error, model)}" if model else ""
        raise KerfError(f"{what}{place}: {type(error).__name__}: {summary}") from error
    finally:
        logging.disable(disabled)


class EarlyRefusals(TorchFunctionMode):
    """Stops a trace at the first op that cannot hold for every length. torch.export would finish
    it first, which takes minutes for a recurrent model, and then name no module."""

    def __init__(self, length: Any, longest: int) -> None:
        super().__init__()
        self._symbol, self._guards = length.node.expr, length.node.shape_env.guards
        self._checked, self._lengths = len(self._guards), (2, 3, longest - 1, longest)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv1d and isinstance(args[0].shape[-1], torch.SymInt):
            raise UnsupportedError("aten.conv1d across tokens")
        result = func(*args, **kwargs or {})
        for guard in self._guards[self._checked :]:
            if any(guard.expr.subs(self._symbol, n) is sympy.false for n in self._lengths):
                frame = guard.sloc.framework_loc
                is_own = "transformers" in getattr(frame, "filename", "")
                example = f" (`{frame.line}`)" if is_own else ""
                raise UnsupportedError(f"code that changes with the request's length{example}")
        self._checked = len(self._guards)
        return result
