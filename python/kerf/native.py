"""The C API of kerf/runtime.h, through ctypes, which releases the GIL in every call."""

import ctypes
from ctypes import (
    POINTER,
    c_bool,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
)
from functools import cache
from typing import Any

from kerf.errors import KerfError, QueueFull
from kerf.tools import bin_folder

# In the order of kerf_status_code.
_CODES = (
    "ok", "invalid_argument", "not_found", "invalid_file", "out_of_memory", "unavailable",
    "device_failure", "rank_failure", "not_finite", "internal", "queue_full",
)  # fmt: skip


class Struct(ctypes.Structure):
    def __init__(self, **fields: Any) -> None:
        super().__init__(struct_size=ctypes.sizeof(self), **fields)
        for name, value in fields.items():
            # ctypes would wrap an integer that does not fit.
            if type(kept := getattr(self, name)) is int and kept != value:
                raise KerfError(f"{name} is out of range: {value}")


class EngineOptions(Struct):
    _fields_ = (
        ("struct_size", c_size_t),
        ("weights", c_char_p),
        ("random_weights", c_bool),
        ("keep_logits", c_bool),
        ("launch", c_int),
        ("threads", c_int32),
        ("max_context", c_int32),
        ("max_batch", c_int32),
        ("step_tokens", c_int32),
        ("kv_memory", c_int64),
        ("gpus", POINTER(c_int32)),
        ("gpu_count", c_size_t),
        ("timeout_seconds", c_double),
        ("trace", c_void_p),
        ("max_requests", c_int32),
        ("mpi_communicator", c_void_p),
    )


class EngineInfo(Struct):
    _fields_ = (
        ("struct_size", c_size_t),
        ("rank", c_int32),
        ("ranks", c_int32),
        ("threads", c_int32),
        ("vocab_size", c_int32),
        ("max_context", c_int32),
        ("max_batch", c_int32),
        ("step_tokens", c_int32),
        ("kv_tokens", c_int64),
        ("device", c_char_p),
    )


class LogitBias(ctypes.Structure):
    _fields_ = (("token", c_int32), ("bias", c_float))


class RequestOptions(Struct):
    _fields_ = (
        ("struct_size", c_size_t),
        ("prompt", POINTER(c_int32)),
        ("prompt_length", c_size_t),
        ("max_new_tokens", c_int32),
        ("temperature", c_float),
        ("top_k", c_int32),
        ("top_p", c_float),
        ("seed", c_uint64),
        ("ignore_eos", c_bool),
        ("keep_logits", c_bool),
        ("stop_tokens", POINTER(c_int32)),
        ("stop_token_count", c_size_t),
        ("min_p", c_float),
        ("repetition_penalty", c_float),
        ("presence_penalty", c_float),
        ("frequency_penalty", c_float),
        ("logit_bias", POINTER(LogitBias)),
        ("logit_bias_count", c_size_t),
        ("no_repeat_ngram_size", c_int32),
    )


class RequestState(Struct):
    _fields_ = (
        ("struct_size", c_size_t),
        ("finish", c_int),
        ("tokens", POINTER(c_int32)),
        ("token_count", c_size_t),
        ("logits", POINTER(c_float)),
        ("logit_rows", c_size_t),
        ("first_token_seconds", c_double),
        ("last_token_seconds", c_double),
    )


class GraphInfo(Struct):
    _fields_ = (
        ("struct_size", c_size_t),
        ("rank", c_int32),
        ("ranks", c_int32),
        ("input_count", c_size_t),
        ("output_count", c_size_t),
        ("device", c_char_p),
    )


class Tensor(Struct):
    _fields_ = (
        ("struct_size", c_size_t),
        ("dtype", c_int),
        ("dims", c_size_t),
        ("shape", POINTER(c_int64)),
        ("data", c_void_p),
    )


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
            code = _CODES[loaded.kerf_status_get_code(status)]
            loaded.kerf_status_free(status)
            raise (QueueFull if code == "queue_full" else KerfError)(message, code)

    def declare(name: str, result: Any, *arguments: Any) -> None:
        function = getattr(loaded, "kerf_" + name)
        function.restype, function.argtypes = result, arguments
        if result is c_void_p:
            function.errcheck = raise_status

    handles = POINTER(c_void_p)
    declare("status_get_message", c_char_p, c_void_p)
    declare("status_get_code", c_int, c_void_p)
    declare("status_free", None, c_void_p)
    declare("count_gpus", c_void_p, POINTER(c_int32))
    declare("engine_create", c_void_p, c_char_p, POINTER(EngineOptions), handles)
    declare("engine_destroy", None, c_void_p)
    declare("engine_get_info", c_void_p, c_void_p, POINTER(EngineInfo))
    declare("engine_serve", c_void_p, c_void_p)
    declare("engine_submit", c_void_p, c_void_p, POINTER(RequestOptions), c_size_t, handles)
    declare("request_wait", c_void_p, c_void_p, c_size_t, c_double, POINTER(RequestState))
    declare("request_cancel", None, c_void_p)
    declare("request_release", None, c_void_p)
    declare("graph_create", c_void_p, c_char_p, POINTER(EngineOptions), handles)
    declare("graph_destroy", None, c_void_p)
    declare("graph_get_info", c_void_p, c_void_p, POINTER(GraphInfo))
    declare("graph_serve", c_void_p, c_void_p)
    declare("graph_run", c_void_p, c_void_p, POINTER(Tensor), c_size_t, handles)
    declare("outputs_get", c_void_p, c_void_p, c_size_t, POINTER(Tensor))
    declare("outputs_release", None, c_void_p)
    declare("private_output_open", c_void_p, c_char_p, handles, POINTER(c_char_p))
    declare("private_output_commit", c_void_p, c_void_p)
    declare("private_has_checksum", c_bool, c_char_p, c_size_t, c_char_p)
    declare("private_output_close", None, c_void_p)
    return loaded
