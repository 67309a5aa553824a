"""`make generate` writes this file from kerf/runtime.h and capi/PythonApi.h."""

import ctypes
from enum import IntEnum
from typing import Any

from kerf.sized import Struct


class StatusCode(IntEnum):
    KERF_OK = 0
    KERF_INVALID_ARGUMENT = 1
    KERF_NOT_FOUND = 2
    KERF_INVALID_FILE = 3
    KERF_OUT_OF_MEMORY = 4
    KERF_UNAVAILABLE = 5
    KERF_DEVICE_FAILURE = 6
    KERF_RANK_FAILURE = 7
    KERF_NOT_FINITE = 8
    KERF_INTERNAL = 9
    KERF_QUEUE_FULL = 10


class Dtype(IntEnum):
    KERF_F32 = 0
    KERF_BF16 = 1
    KERF_F16 = 2
    KERF_I64 = 3
    KERF_I32 = 4
    KERF_BOOL = 5


class Tensor(Struct):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("dtype", ctypes.c_int),
        ("dims", ctypes.c_size_t),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("data", ctypes.c_void_p),
    )


class Launch(IntEnum):
    KERF_LAUNCH_AUTO = 0
    KERF_LAUNCH_THREADS = 1
    KERF_LAUNCH_MPI = 2


class Choice(IntEnum):
    KERF_DEFAULT = 0
    KERF_ON = 1
    KERF_OFF = 2


class TraceOptions(Struct):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("folder", ctypes.c_char_p),
        ("ranks", ctypes.POINTER(ctypes.c_int32)),
        ("rank_count", ctypes.c_size_t),
        ("steps", ctypes.POINTER(ctypes.c_int32)),
        ("step_count", ctypes.c_size_t),
        ("ops", ctypes.POINTER(ctypes.c_char_p)),
        ("op_count", ctypes.c_size_t),
        ("values", ctypes.c_bool),
    )


class EngineOptions(Struct):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("weights", ctypes.c_char_p),
        ("random_weights", ctypes.c_bool),
        ("keep_logits", ctypes.c_bool),
        ("launch", ctypes.c_int),
        ("threads", ctypes.c_int32),
        ("max_context", ctypes.c_int32),
        ("max_batch", ctypes.c_int32),
        ("step_tokens", ctypes.c_int32),
        ("kv_memory", ctypes.c_int64),
        ("gpus", ctypes.POINTER(ctypes.c_int32)),
        ("gpu_count", ctypes.c_size_t),
        ("timeout_seconds", ctypes.c_double),
        ("trace", ctypes.POINTER(TraceOptions)),
        ("max_requests", ctypes.c_int32),
        ("mpi_communicator", ctypes.c_void_p),
        ("tensors", ctypes.POINTER(Tensor)),
        ("tensor_names", ctypes.POINTER(ctypes.c_char_p)),
        ("tensor_count", ctypes.c_size_t),
        ("prefix_cache", ctypes.c_int),
        ("timed_chunks", ctypes.c_int),
        ("speculation", ctypes.c_int),
        ("draft_bundle", ctypes.c_char_p),
    )


class EngineInfo(Struct):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("rank", ctypes.c_int32),
        ("ranks", ctypes.c_int32),
        ("threads", ctypes.c_int32),
        ("vocab_size", ctypes.c_int32),
        ("max_context", ctypes.c_int32),
        ("max_batch", ctypes.c_int32),
        ("step_tokens", ctypes.c_int32),
        ("kv_tokens", ctypes.c_int64),
        ("device", ctypes.c_char_p),
        ("replicas", ctypes.c_int32),
        ("max_requests", ctypes.c_int32),
    )


class EngineStats(Struct):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("waiting_requests", ctypes.c_int64),
        ("running_requests", ctypes.c_int64),
        ("held_tokens", ctypes.c_int64),
        ("kept_tokens", ctypes.c_int64),
        ("steps", ctypes.c_int64),
        ("prompt_tokens", ctypes.c_int64),
        ("cached_prompt_tokens", ctypes.c_int64),
        ("generated_tokens", ctypes.c_int64),
        ("preemptions", ctypes.c_int64),
        ("draft_tokens", ctypes.c_int64),
        ("accepted_draft_tokens", ctypes.c_int64),
    )


class LogitBias(ctypes.Structure):
    _fields_ = (
        ("token", ctypes.c_int32),
        ("bias", ctypes.c_float),
    )


class LogitRule(ctypes.Structure):
    _fields_ = (
        ("token", ctypes.c_int32),
        ("bias", ctypes.c_float),
        ("first", ctypes.c_int32),
        ("last", ctypes.c_int32),
        ("after", ctypes.POINTER(ctypes.c_int32)),
        ("after_length", ctypes.c_size_t),
    )


class RequestOptions(Struct):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("prompt", ctypes.POINTER(ctypes.c_int32)),
        ("prompt_length", ctypes.c_size_t),
        ("max_new_tokens", ctypes.c_int32),
        ("temperature", ctypes.c_float),
        ("top_k", ctypes.c_int32),
        ("top_p", ctypes.c_float),
        ("seed", ctypes.c_uint64),
        ("ignore_eos", ctypes.c_bool),
        ("keep_logits", ctypes.c_bool),
        ("stop_tokens", ctypes.POINTER(ctypes.c_int32)),
        ("stop_token_count", ctypes.c_size_t),
        ("min_p", ctypes.c_float),
        ("repetition_penalty", ctypes.c_float),
        ("presence_penalty", ctypes.c_float),
        ("frequency_penalty", ctypes.c_float),
        ("logit_bias", ctypes.POINTER(LogitBias)),
        ("logit_bias_count", ctypes.c_size_t),
        ("no_repeat_ngram_size", ctypes.c_int32),
        ("logit_rules", ctypes.POINTER(LogitRule)),
        ("logit_rule_count", ctypes.c_size_t),
        ("logprobs", ctypes.c_bool),
        ("top_logprobs", ctypes.c_int32),
        ("score_from", ctypes.c_int32),
        ("constrained", ctypes.c_bool),
        ("cache_salt", ctypes.c_char_p),
    )


class Logprob(ctypes.Structure):
    _fields_ = (
        ("token", ctypes.c_int32),
        ("logprob", ctypes.c_float),
    )


class Finish(IntEnum):
    KERF_RUNNING = 0
    KERF_FINISH_EOS = 1
    KERF_FINISH_LENGTH = 2
    KERF_FINISH_CONTEXT = 3
    KERF_FINISH_CANCELLED = 4
    KERF_FINISH_FAILED = 5
    KERF_FINISH_STOP = 6


class RequestState(Struct):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("finish", ctypes.c_int),
        ("tokens", ctypes.POINTER(ctypes.c_int32)),
        ("token_count", ctypes.c_size_t),
        ("logits", ctypes.POINTER(ctypes.c_float)),
        ("logit_rows", ctypes.c_size_t),
        ("first_token_seconds", ctypes.c_double),
        ("last_token_seconds", ctypes.c_double),
        ("logprobs", ctypes.POINTER(Logprob)),
        ("logprob_rows", ctypes.c_size_t),
        ("cached_tokens", ctypes.c_int32),
    )


class GraphInfo(Struct):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("rank", ctypes.c_int32),
        ("ranks", ctypes.c_int32),
        ("input_count", ctypes.c_size_t),
        ("output_count", ctypes.c_size_t),
        ("device", ctypes.c_char_p),
    )


# Each function's result, or STATUS if that is a kerf_status, and its arguments.
STATUS = object()
FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "kerf_version": (ctypes.c_char_p, []),
    "kerf_status_get_code": (ctypes.c_int, [ctypes.c_void_p]),
    "kerf_status_get_message": (ctypes.c_char_p, [ctypes.c_void_p]),
    "kerf_status_free": (None, [ctypes.c_void_p]),
    "kerf_engine_create": (
        STATUS,
        [ctypes.c_char_p, ctypes.POINTER(EngineOptions), ctypes.POINTER(ctypes.c_void_p)],
    ),
    "kerf_engine_destroy": (None, [ctypes.c_void_p]),
    "kerf_engine_get_info": (STATUS, [ctypes.c_void_p, ctypes.POINTER(EngineInfo)]),
    "kerf_engine_get_stats": (STATUS, [ctypes.c_void_p, ctypes.POINTER(EngineStats)]),
    "kerf_engine_serve": (STATUS, [ctypes.c_void_p]),
    "kerf_count_gpus": (STATUS, [ctypes.POINTER(ctypes.c_int32)]),
    "kerf_calibrate": (STATUS, [ctypes.c_bool, ctypes.POINTER(ctypes.c_char_p)]),
    "kerf_engine_submit": (
        STATUS,
        [
            ctypes.c_void_p,
            ctypes.POINTER(RequestOptions),
            ctypes.c_size_t,
            ctypes.POINTER(ctypes.c_void_p),
        ],
    ),
    "kerf_request_wait": (
        STATUS,
        [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_double, ctypes.POINTER(RequestState)],
    ),
    "kerf_request_allow": (
        STATUS,
        [ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint32), ctypes.c_size_t],
    ),
    "kerf_request_cancel": (None, [ctypes.c_void_p]),
    "kerf_request_release": (None, [ctypes.c_void_p]),
    "kerf_watcher_create": (
        STATUS,
        [ctypes.POINTER(ctypes.c_void_p), ctypes.POINTER(ctypes.c_int32)],
    ),
    "kerf_watcher_destroy": (None, [ctypes.c_void_p]),
    "kerf_request_watch": (
        STATUS,
        [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_uint64],
    ),
    "kerf_watcher_take": (
        ctypes.c_size_t,
        [ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint64), ctypes.c_size_t],
    ),
    "kerf_graph_create": (
        STATUS,
        [ctypes.c_char_p, ctypes.POINTER(EngineOptions), ctypes.POINTER(ctypes.c_void_p)],
    ),
    "kerf_graph_destroy": (None, [ctypes.c_void_p]),
    "kerf_graph_get_info": (STATUS, [ctypes.c_void_p, ctypes.POINTER(GraphInfo)]),
    "kerf_graph_serve": (STATUS, [ctypes.c_void_p]),
    "kerf_graph_run": (
        STATUS,
        [ctypes.c_void_p, ctypes.POINTER(Tensor), ctypes.c_size_t, ctypes.POINTER(ctypes.c_void_p)],
    ),
    "kerf_outputs_get": (STATUS, [ctypes.c_void_p, ctypes.c_size_t, ctypes.POINTER(Tensor)]),
    "kerf_outputs_release": (None, [ctypes.c_void_p]),
    "kerf_private_output_open": (
        STATUS,
        [ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p), ctypes.POINTER(ctypes.c_char_p)],
    ),
    "kerf_private_output_commit": (STATUS, [ctypes.c_void_p]),
    "kerf_private_output_close": (None, [ctypes.c_void_p]),
    "kerf_private_has_checksum": (
        ctypes.c_bool,
        [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_char_p],
    ),
}
