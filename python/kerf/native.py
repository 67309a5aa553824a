"""Loads the runtime through ctypes, which releases the GIL in every call."""

import ctypes
from ctypes import c_int32
from functools import cache
from typing import Any

from kerf import capi
from kerf.errors import KerfError, QueueFull
from kerf.tools import bin_folder


def int_array(values: Any) -> "ctypes.Array[c_int32]":
    """Of a sequence, a NumPy array or a torch tensor."""
    if isinstance(values, bytes | bytearray | memoryview):
        raise KerfError("bytes are neither text nor token ids; decode them first")
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, int) or not all(hasattr(value, "__index__") for value in values):
        raise TypeError("ids are a flat list, array or tensor of integers")
    array = (c_int32 * len(values))(*values)
    for stored, value in zip(array, values, strict=True):
        if stored != value:
            raise KerfError(f"{value} is outside the range of ids")
    return array


@cache
def library() -> ctypes.CDLL:
    """Its functions that return a status raise KerfError instead."""
    try:
        loaded = ctypes.CDLL(str(bin_folder().parent / "lib" / "libkerf_runtime.so"))
    except OSError as error:
        raise KerfError(f"Kerf's runtime cannot be loaded: {error}") from error

    def raise_status(status: int | None, *_: object) -> None:
        if status:
            message = loaded.kerf_status_get_message(status).decode(errors="replace")
            code = (
                capi.StatusCode(loaded.kerf_status_get_code(status))
                .name.removeprefix("KERF_")
                .lower()
            )
            loaded.kerf_status_free(status)
            raise (QueueFull if code == "queue_full" else KerfError)(message, code)

    for name, (result, arguments) in capi.FUNCTIONS.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = (
            result if result is not capi.STATUS else ctypes.c_void_p,
            arguments,
        )
        if result is capi.STATUS:
            function.errcheck = raise_status
    return loaded
