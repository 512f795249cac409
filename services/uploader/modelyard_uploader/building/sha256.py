"""A SHA-256 whose state can be saved, so that a file's hash is still checked when its transfer is resumed.

hashlib hides the state, so this calls the OpenSSL that hashlib itself uses, at the same speed.
"""

import ctypes
import hashlib
import sys
from contextlib import suppress
from functools import cache

import numpy as np


class _Context(ctypes.LittleEndianStructure):
    """SHA256_CTX of openssl/sha.h."""

    _fields_ = (
        ("h", ctypes.c_uint32 * 8),
        ("bits", ctypes.c_uint32 * 2),
        ("block", ctypes.c_uint8 * 64),
        ("in_block", ctypes.c_uint32),
        ("digest_size", ctypes.c_uint32),
    )


class Sha256:
    """Where OpenSSL cannot be called, it hashes all the same, and only has no state to save."""

    def __init__(self, state: bytes | None = None) -> None:
        self._openssl = _openssl()
        self._plain = hashlib.sha256()
        self._context = _Context()
        if state is not None:
            if not can_restore(state):
                raise ValueError("This is not the state of a SHA-256.")
            self._context = _Context.from_buffer_copy(state)
        elif self._openssl:
            self._openssl.SHA256_Init(ctypes.byref(self._context))

    def update(self, data: bytes | memoryview) -> None:
        if self._openssl is None:
            self._plain.update(data)
        else:
            view = np.frombuffer(data, np.uint8)
            self._openssl.SHA256_Update(ctypes.byref(self._context), view.ctypes.data, len(view))

    def hexdigest(self) -> str:
        if self._openssl is None:
            return self._plain.hexdigest()
        digest = ctypes.create_string_buffer(32)
        self._openssl.SHA256_Final(digest, ctypes.byref(_Context.from_buffer_copy(self._context)))
        return digest.raw.hex()

    def state(self) -> bytes:
        return bytes(self._context)


def has_state() -> bool:
    return _openssl() is not None


def can_restore(state: bytes) -> bool:
    """OpenSSL trusts the lengths in a state."""
    if not has_state() or len(state) != ctypes.sizeof(_Context):
        return False
    context = _Context.from_buffer_copy(state)
    return bool(context.in_block < 64 and context.digest_size == 32)


@cache
def _openssl() -> ctypes.CDLL | None:
    # A Python that has OpenSSL built in exports none of it, but Linux has a copy of its own.
    for name in (getattr(sys.modules.get("_hashlib"), "__file__", None), "libcrypto.so.3", "libcrypto.so.1.1"):
        with suppress(OSError, AttributeError):
            library = ctypes.CDLL(name)
            library.SHA256_Update.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
            if _has_known_layout(library):
                return library
    return None


def _has_known_layout(library: ctypes.CDLL) -> bool:
    """The state is copied halfway, out of a buffer that has room for any layout."""
    first, second, digest = (ctypes.create_string_buffer(1024) for _ in range(3))
    library.SHA256_Init(first)
    library.SHA256_Update(first, b"x" * 100, 100)
    context = _Context.from_buffer_copy(first)
    if (context.in_block, context.digest_size) != (36, 32) or any(first.raw[ctypes.sizeof(context) :]):
        return False
    second.raw = bytes(context)
    library.SHA256_Final(digest, second)
    return digest.raw[:32] == hashlib.sha256(b"x" * 100).digest()
