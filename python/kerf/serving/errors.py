"""Refusals and failures in OpenAI's form."""

from typing import Any

from pydantic import ValidationError

from kerf.errors import KerfError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


def of_engine(error: KerfError) -> ApiError:
    status = {None: 400, "invalid_argument": 400, "queue_full": 429}.get(error.code, 500)
    return ApiError(status, str(error), code=error.code)


def of_body(error: ValidationError) -> ApiError:
    # Of a union's alternatives, the one that got furthest says most.
    worst = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
    place = ".".join(str(part) for part in worst["loc"] if "[" not in str(part))
    if worst["type"] == "extra_forbidden":
        return ApiError(400, f"{place} is not supported", place, "unsupported_parameter")
    return ApiError(400, f"{place or 'the body'}: {worst['msg']}", place or None)
