"""The store's C API, from the library in $PCOORD_BUILD. A call lets other Python threads run."""

import contextlib
import ctypes
import os
from ctypes import POINTER, byref, c_bool, c_char_p, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path

from peers import PATIENCE

BUILD = Path(os.environ.get("PCOORD_BUILD", Path(__file__).resolve().parents[3] / "build/release"))
PATIENCE_MS = PATIENCE * 1000
FLOAT64 = 21

_library = ctypes.CDLL(str(BUILD / "lib/libpcoord.so"))
for _name in ("status_name", "last_error", "server_address"):
    getattr(_library, f"pcoord_{_name}").restype = c_char_p


class Error(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")
        self.status, self.message = status, message


@contextlib.contextmanager
def fails(case, status, text):
    """Expects an error with a status such as "TIMEOUT", and the text in its message."""
    with case.assertRaises(Error) as caught:
        yield caught
    case.assertEqual(caught.exception.status, status, caught.exception)
    case.assertIn(text, caught.exception.message)


def _call(name, *arguments):
    arguments = [each.encode() if isinstance(each, str) else each for each in arguments]
    if status := getattr(_library, f"pcoord_{name}")(*arguments):
        status = _library.pcoord_status_name(status).decode().removeprefix("PCOORD_ERR_")
        raise Error(status, _library.pcoord_last_error().decode())


def _sized(data):
    return data, c_size_t(len(data or b""))


class _Buffer(ctypes.Structure):
    _fields_ = [("data", c_void_p), ("len", c_size_t)]

    def copy(self):
        return ctypes.string_at(self.data, self.len)


class _Buffers(ctypes.Structure):
    _fields_ = [("items", POINTER(POINTER(_Buffer))), ("count", c_size_t)]


def _take(buffer):
    value = buffer.contents.copy() if buffer else None
    _library.pcoord_buffer_release(buffer)
    return value


class _ServerOptions(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("token", c_char_p),
        ("world_size", c_uint32),
        ("flags", c_uint32),
    ]


class _StoreOptions(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("token", c_char_p),
        ("job", c_char_p),
        ("rank", c_uint32),
        ("world_size", c_uint32),
        ("heartbeat_timeout_ms", c_int64),
    ]


def _options(kind, fields):
    fields = {k: v.encode() if isinstance(v, str) else v for k, v in fields.items()}
    return byref(kind(size=ctypes.sizeof(kind), **fields))


class Server(contextlib.AbstractContextManager):
    def __init__(self, **options):
        self.handle = c_void_p()
        _call("server_start", "127.0.0.1:0", _options(_ServerOptions, options), byref(self.handle))
        self.address = _library.pcoord_server_address(self.handle).decode()
        self.port = int(self.address.rpartition(":")[2])

    def __exit__(self, *_):
        _library.pcoord_server_destroy(self.handle)


class Store(contextlib.AbstractContextManager):
    def __init__(self, address, timeout_ms=PATIENCE_MS, **options):
        self.handle, self.rank = c_void_p(), options.get("rank", 0)
        self.world_size = options.get("world_size", 0)
        options = _options(_StoreOptions, options)
        _call("store_connect", address, options, c_int64(timeout_ms), byref(self.handle))

    def __exit__(self, *_):
        # Never destroyed, since a failed test may have left a thread in a call.
        self.shutdown()

    def shutdown(self):
        _call("store_shutdown", self.handle)

    def _call(self, name, inputs, *outputs, timeout_ms=PATIENCE_MS):
        _call(f"store_{name}", self.handle, *inputs, c_int64(timeout_ms), *map(byref, outputs))

    def _fetch(self, name, key, **timeout):
        self._call(name, [key], buffer := POINTER(_Buffer)(), **timeout)
        return _take(buffer)

    def set(self, key, value, **timeout):
        self._call("set", [key, *_sized(value)], **timeout)

    def append(self, key, value):
        self._call("append", [key, *_sized(value)])

    def get(self, key, **timeout):
        return self._fetch("get", key, **timeout)

    def try_get(self, key):
        try:
            return self._fetch("try_get", key)
        except Error as error:
            if error.status != "NOT_FOUND":
                raise
            return None

    def add(self, key, amount):
        self._call("add", [key, c_int64(amount)], total := c_int64())
        return total.value

    def compare_set(self, key, expected, desired):
        swapped, held = c_bool(), POINTER(_Buffer)()
        self._call("compare_set", [key, *_sized(expected), *_sized(desired)], swapped, held)
        return swapped.value, _take(held)

    def list(self, prefix):
        self._call("list", [prefix], buffers := POINTER(_Buffers)())
        keys = [item.contents.copy() for item in buffers.contents.items[: buffers.contents.count]]
        _library.pcoord_buffers_release(buffers)
        return keys

    def watch(self, prefix):
        self._call("watch", [prefix], watch := c_void_p())
        return watch

    def queue_push(self, name, value):
        self._call("queue_push", [name, *_sized(value)])

    def queue_pop(self, name, **timeout):
        return self._fetch("queue_pop", name, **timeout)

    def barrier(self, name, **timeout):
        self._call("barrier", [name], **timeout)

    def broadcast(self, name, root, data):
        buffer = ctypes.create_string_buffer(data, len(data))
        self._call("broadcast", [name, c_uint32(root), buffer, c_size_t(len(data))])
        return buffer.raw

    def allgather(self, name, mine):
        everyone = ctypes.create_string_buffer(len(mine) * self.world_size)
        self._call("allgather", [name, *_sized(mine), everyone])
        return everyone.raw

    def allreduce(self, name, mine, op="sum", **timeout):
        """Of a list of doubles."""
        array, op = (ctypes.c_double * len(mine))(*mine), ["sum", "min", "max"].index(op) + 1
        self._call("allreduce", [name, array, c_size_t(len(mine)), FLOAT64, op, array], **timeout)
        return array[:]
