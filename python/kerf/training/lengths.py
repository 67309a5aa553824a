"""For which numbers of rows and tokens the trace of a language model holds."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from kerf.errors import KerfError
from kerf.training.tracing import Sizes, user_inputs

TRACED_LENGTH = 7
_DEFAULT_CONTEXT = 4096


class _Calls(TorchFunctionMode):
    """Each call of PyTorch, with its line and its floats. Integers may be sizes."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        caller = sys._getframe(1)
        floats = [x for x in args if isinstance(x, float)]
        self.made.append((func, caller.f_code, caller.f_lasti, floats))
        return func(*args, **kwargs or {})


class Lengths:
    """`run` calls the module on so many rows of so many tokens. `is_marked` says that transformers'
    hooks were traced, which stand for its special cases of one token and of the whole context."""

    def __init__(
        self,
        program: ExportedProgram,
        run: Callable[[int, int], Any],
        stated: int | None,
        rows: int,
        length: int,
        *,
        is_marked: bool,
    ) -> None:
        self._sizes, self._inputs = Sizes(program), len(user_inputs(program))
        self._run, self._is_marked = run, is_marked
        self._calls_for = cache(self._record)
        # A table that is as long as the context may be traced only for less.
        is_long = self._meets_guards(_DEFAULT_CONTEXT)
        context = self.context = stated or (max(length, _DEFAULT_CONTEXT) if is_long else length)
        probes = (own for own in (3, 4, 18, context // 2, context - 1) if 2 < own < context)
        if not all(map(self._meets_guards, probes)) or (
            length <= context and not self.hold(1, length)
        ):
            raise KerfError("its code changes with the number of tokens")
        if not all(self.hold(own, TRACED_LENGTH) for own in (2, rows)):
            raise KerfError("its code changes with the number of rows")

    def _meets_guards(self, length: int) -> bool:
        return self._sizes.hold_for([(1, length)] * self._inputs)

    def _record(self, rows: int, length: int) -> list[Any]:
        calls = _Calls()
        with torch.no_grad(), torch.random.fork_rng([]), calls:
            self._run(rows, length)
        return calls.made

    def hold(self, rows: int, length: int) -> bool:
        """A guard may also come from a slice or a view, and the module then runs the same code."""
        if rows > 1 and not self._is_marked and not self._is_as_traced(rows, TRACED_LENGTH):
            return False
        if length == 0 or self._meets_guards(length):
            return True
        if self._is_marked and length in (1, self.context):
            return True
        return self._is_as_traced(1, length)

    def _is_as_traced(self, rows: int, length: int) -> bool:
        return self._calls_for(rows, length) == self._calls_for(1, TRACED_LENGTH)
