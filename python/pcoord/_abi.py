"""The part of pcoord.h that this package uses, under the header's names less their prefix."""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_double,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any

FOREVER = -1
OK = 0
DONE = 1
ERR_INVALID = 2
ERR_TIMEOUT = 3
ERR_NOT_FOUND = 4
ERR_CLOSED = 5
ERR_FAILED = 7
ERR_PEER_LOST = 9
ERR_UNREACHABLE = 10
ERR_ADDRESS_IN_USE = 11
ERR_REFUSED = 12
ERR_PROTOCOL = 13
ERR_LIMIT = 14
ERR_UNSUPPORTED = 15
ERR_SYSTEM = 16
STORE_TCP_ONLY = 1
NO_COLOR = -1
REDUCE_SUM = 1
REDUCE_MIN = 2
REDUCE_MAX = 3
TYPE_INT32 = 16
TYPE_INT64 = 17
TYPE_UINT32 = 18
TYPE_UINT64 = 19
TYPE_FLOAT32 = 20
TYPE_FLOAT64 = 21
NO_RANK = 2**32 - 1
NO_STEP = 2**64 - 1
VERDICT_COMMIT = 1
VERDICT_REJOIN = 2
VERDICT_STOP = 4
CHECKPOINT_MEMORY = 1
CHECKPOINT_READ_ONLY = 4
DELIMITER_AFTER = 1
DELIMITER_BEFORE = 2
LOADER_SHUFFLE = 256
LOADER_DROP_LAST = 512
LOADER_NO_REPEAT = 1024
LOADER_DOCUMENTS = 2048
LOADER_PACK = 4096


class buffer_t(Structure):
    _fields_ = [("data", c_void_p), ("len", c_size_t)]


class buffers_t(Structure):
    _fields_ = [("items", POINTER(POINTER(buffer_t))), ("count", c_size_t)]


class store_options_t(Structure):
    _fields_ = [
        ("size", c_size_t),
        ("token", c_char_p),
        ("job", c_char_p),
        ("rank", c_uint32),
        ("world_size", c_uint32),
        ("heartbeat_timeout_ms", c_int64),
        ("flags", c_uint32),
        ("reserved", c_uint32),
    ]


class job_options_t(Structure):
    _fields_ = [("size", c_size_t), ("store", c_char_p)]


class job_info_t(Structure):
    _fields_ = [
        ("rank", c_uint32),
        ("world_size", c_uint32),
        ("local_rank", c_uint32),
        ("local_size", c_uint32),
        ("node_rank", c_uint32),
        ("node_count", c_uint32),
        ("attempt", c_uint32),
        ("restarts", c_uint32),
        ("launcher", c_char_p),
        ("generation", c_uint64),
        ("step", c_uint64),
        ("donor", c_uint32),
        ("stale_ranks", c_uint32),
        ("previous_rank", c_uint32),
        ("previous_world_size", c_uint32),
        ("address", c_char_p),
    ]


class checkpoint_options_t(Structure):
    _fields_ = [
        ("size", c_size_t),
        ("name", c_char_p),
        ("directory", c_char_p),
        ("keep", c_uint32),
        ("flags", c_uint32),
    ]


class checkpoint_info_t(Structure):
    _fields_ = [
        ("step", c_uint64),
        ("len", c_uint64),
        ("offsets", POINTER(c_uint64)),
        ("world_size", c_uint32),
        ("source", c_uint32),
        ("damage", c_char_p),
    ]


class pool_options_t(Structure):
    _fields_ = [
        ("size", c_size_t),
        ("worker", c_void_p),
        ("mode", c_uint32),
        ("workers", c_uint32),
        ("depth", c_uint32),
        ("flags", c_uint32),
        ("max_output", c_size_t),
        ("max_queued", c_size_t),
        ("user", c_void_p),
        ("config", c_void_p),
        ("config_len", c_size_t),
        ("env", POINTER(c_char_p)),
        ("seed", c_uint64),
        ("task_timeout_ms", c_int64),
        ("max_memory", c_size_t),
        ("max_memory_text", c_char_p),
        ("retries", c_uint32),
        ("max_restarts", c_uint32),
    ]


class tokens_t(Structure):
    _fields_ = [
        ("size", c_size_t),
        ("path", c_char_p),
        ("weight", c_double),
        ("token_size", c_uint32),
        ("reserved", c_uint32),
        ("delimiter", c_uint32),
        ("delimiter_place", c_uint32),
    ]


class loader_options_t(Structure):
    _fields_ = [
        ("size", c_size_t),
        ("pool", POINTER(pool_options_t)),
        ("samples", c_uint64),
        ("source", c_void_p),
        ("sample_size", c_size_t),
        ("batch_size", c_uint32),
        ("rank", c_uint32),
        ("world_size", c_uint32),
        ("flags", c_uint32),
        ("on_bad", c_uint32),
        ("reserved", c_uint32),
        ("global_batch_size", c_uint64),
        ("tokens", POINTER(POINTER(tokens_t))),
        ("sequence_length", c_uint32),
        ("reserved2", c_uint32),
        ("datasets", c_void_p),
        ("fields", c_void_p),
        ("sampler", c_void_p),
    ]


class batch_t(Structure):
    _fields_ = [
        ("data", c_void_p),
        ("count", c_size_t),
        ("sample_size", c_size_t),
        ("indices", c_void_p),
        ("lens", c_void_p),
        ("epoch", c_uint64),
        ("number", c_uint64),
        ("bad", c_void_p),
        ("bad_count", c_size_t),
        ("step", c_uint64),
        ("step_samples", c_uint32),
        ("last_in_step", c_uint32),
        ("datasets", c_void_p),
        ("fields", c_void_p),
        ("field_count", c_size_t),
        ("document_offsets", c_void_p),
        ("document_count", c_uint32),
        ("longest_document", c_uint32),
        ("padding", c_size_t),
    ]


LossCallback = CFUNCTYPE(None, c_uint32, c_char_p, c_void_p)

_status, _handle, _text, _ms = c_int32, c_void_p, c_char_p, c_int64
_texts, _out, _out_bool = POINTER(c_char_p), POINTER(c_void_p), POINTER(c_bool)
_bytes = (c_void_p, c_size_t)

# The result, and then the arguments.
MAY_WAIT: dict[str, tuple[Any, ...]] = {
    "fail": (c_int, _text),
    "store_connect": (_status, _text, POINTER(store_options_t), _ms, _out),
    "store_view": (_status, _handle, _text, _out),
    "store_shutdown": (_status, _handle),
    "store_destroy": (None, _handle),
    "store_set": (_status, _handle, _text, *_bytes, _ms),
    "store_get": (_status, _handle, _text, _ms, _out),
    "store_try_get": (_status, _handle, _text, _ms, _out),
    "store_wait": (_status, _handle, _texts, c_size_t, _ms),
    "store_add": (_status, _handle, _text, c_int64, _ms, POINTER(c_int64)),
    "store_append": (_status, _handle, _text, *_bytes, _ms),
    "store_set_if_absent": (_status, _handle, _text, *_bytes, _ms, _out_bool),
    "store_compare_set": (_status, _handle, _text, *_bytes, *_bytes, _ms, _out_bool, _out),
    "store_delete": (_status, _handle, _text, _ms, _out_bool),
    "store_set_many": (
        _status,
        _handle,
        _texts,
        POINTER(c_void_p),
        POINTER(c_size_t),
        c_size_t,
        _ms,
    ),
    "store_get_many": (_status, _handle, _texts, c_size_t, _ms, _out),
    "store_list": (_status, _handle, _text, _ms, _out),
    "store_delete_prefix": (_status, _handle, _text, _ms, POINTER(c_uint64)),
    "store_queue_push": (_status, _handle, _text, *_bytes, _ms),
    "store_queue_pop": (_status, _handle, _text, _ms, _out),
    "store_queue_len": (_status, _handle, _text, _ms, POINTER(c_uint64)),
    "store_barrier": (_status, _handle, _text, _ms),
    "store_broadcast": (_status, _handle, _text, c_uint32, *_bytes, _ms),
    "store_allgatherv": (_status, _handle, _text, *_bytes, _ms, _out),
    "store_allreduce": (_status, _handle, _text, *_bytes, c_uint32, c_uint32, c_void_p, _ms),
    "store_split": (_status, _handle, _text, c_int32, c_int32, _ms, _out),
    "job_join": (_status, POINTER(job_options_t), _ms, _out),
    "job_pause": (_status, _handle, _ms),
    "job_should_stop": (_status, _handle, c_uint64, _ms, _out_bool),
    "job_agree": (_status, _handle, c_uint64, c_bool, _ms, POINTER(c_uint32)),
    "job_rejoin": (_status, _handle, c_uint64, _ms),
    "job_abort": (_status, _handle, c_int32, _text, _ms),
    "job_on_peer_lost": (_status, _handle, LossCallback, c_void_p),
    "job_shutdown": (_status, _handle, _ms),
    "job_destroy": (None, _handle),
    "checkpoint_open": (_status, _handle, POINTER(checkpoint_options_t), _ms, _out),
    "checkpoint_begin": (_status, _handle, c_uint64, c_size_t, _ms, _out),
    "checkpoint_commit": (_status, _handle),
    "checkpoint_flush": (_status, _handle, _ms),
    "checkpoint_restore": (_status, _handle, _ms, _out),
    "checkpoint_read": (_status, _handle, c_uint64, *_bytes, _ms),
    "checkpoint_destroy": (None, _handle),
    "loader_create": (_status, POINTER(loader_options_t), _ms, _out),
    "loader_start": (_status, _handle, c_uint64, c_uint64),
    "loader_seek": (_status, _handle, c_uint64, c_uint64, c_uint32, c_uint32),
    "loader_next": (_status, _handle, _ms, _out),
    "loader_batches": (_status, _handle, POINTER(c_uint64)),
    "loader_steps": (_status, _handle, POINTER(c_uint64)),
    "loader_samples": (_status, _handle, c_uint32, POINTER(c_uint64)),
    "loader_shutdown": (_status, _handle, _ms),
    "loader_destroy": (None, _handle),
}

# These keep the GIL: to win it back from a busy thread would cost far more than the call.
NEVER_WAIT: dict[str, tuple[Any, ...]] = {
    "version": (_text,),
    "status_name": (_text, _status),
    "last_error": (_text,),
    "buffer_release": (None, c_void_p),
    "buffers_release": (None, c_void_p),
    "batch_release": (None, c_void_p),
    "store_rank": (c_uint32, _handle),
    "store_world_size": (c_uint32, _handle),
    "job_info": (POINTER(job_info_t), _handle),
    "job_store": (_handle, _handle),
    "job_progress": (None, _handle, c_uint64),
    "job_section": (None, _handle, _text),
    "job_request_stop": (None, _handle),
    "job_previous_rank": (c_uint32, _handle, c_uint32),
}
