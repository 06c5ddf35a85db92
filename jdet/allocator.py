"""Keeping one copy of a step's scratch memory in glibc's heap.

XLA's CPU runtime asks for the scratch anew at every call. By default glibc maps and unmaps it, and
the page faults take a quarter of a step. In the heap it stays, but only at the top can it be used
again for sure: a block above it leaves a gap that is too tight, and so a second copy.
"""

import ctypes
import platform

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_MOST_HOLES = 64

_libc: ctypes.CDLL | None = None
_has_room = False


def keep_scratch_memory() -> None:
    """Put all blocks in one heap that keeps what is freed. Until then, the rest does nothing."""
    global _libc
    if platform.libc_ver()[0] == "glibc":
        _libc = ctypes.CDLL(None)
        _libc.malloc.restype = ctypes.c_void_p
        for parameter, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)):
            _libc.mallopt(parameter, value)


def make_room_below_scratch(block_bytes: int) -> None:
    """Once, leave holes for blocks of up to this size. They take no memory until they are used."""
    global _has_room
    if _libc and not _has_room and _has_address_space():
        count = min(psutil.virtual_memory().total // 4 // block_bytes, _MOST_HOLES)
        for block in [_libc.malloc(ctypes.c_size_t(block_bytes)) for _ in range(count)]:
            _libc.realloc(ctypes.c_void_p(block), ctypes.c_size_t(1))  # This keeps them apart.
        _has_room = True


def _has_address_space() -> bool:
    return bool(psutil.Process().rlimit(psutil.RLIMIT_AS)[0] == psutil.RLIM_INFINITY)


def release_free_memory() -> None:
    """Give the heap's free pages back to the system."""
    if _libc:
        _libc.malloc_trim(ctypes.c_size_t(0))
