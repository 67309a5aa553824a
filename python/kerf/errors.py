from collections.abc import Sequence
from typing import NamedTuple


class Diagnostic(NamedTuple):
    severity: str
    """One of "error", "warning", "remark" and "note"."""
    message: str


class KerfError(Exception):
    """Kerf refused something. The message names the cause.

    `code` is the runtime's kerf_status_code in lower case, such as "out_of_memory", or None.
    `diagnostics` has all that the compiler said, in order.
    """

    def __init__(
        self, message: str, code: str | None = None, diagnostics: Sequence[Diagnostic] = ()
    ) -> None:
        super().__init__(message)
        self.code = code
        self.diagnostics = list(diagnostics)


class QueueFull(KerfError):
    """Nothing was queued. Submit again once a request has finished."""
