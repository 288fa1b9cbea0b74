"""The C plugin in the working folder, as if its header had other sizes or another version."""

import ctypes
import mmap

from devicehub.plugin import Native, hookimpl

sizes = {}  # by struct; the others are the library's own
version = None
UNKNOWN_BYTES = 16  # by which a struct of a later time is longer than today's
_kept = []


def _words(address, count):
    return (ctypes.c_size_t * count).from_address(address)


def _resized(struct, address):
    """A copy that ends where a read would crash. Members past today's hold nonsense."""
    pages = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    _kept.append(pages)
    end = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + mmap.PAGESIZE
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), mmap.PAGESIZE, 0) == 0
    own = _words(address, 1)[0]
    size = sizes.get(struct, own)
    known = ctypes.string_at(address, own).ljust(size - UNKNOWN_BYTES, b"\0")
    ctypes.memmove(end - size, known.ljust(size, b"\xff"), size)
    _words(end - size, 1)[0] = size
    return end - size


def _table(kind):
    address = Native.load("./plugin.so", f"old_c_{kind}_api").address
    if version is None and not sizes:
        return Native(address)
    whole = _words(address, _words(address, 1)[0] // 8)
    table = type(whole)(*whole)
    table[1] = table[1] if version is None else version
    if kind == "kernel":
        entries = _words(table[5], table[4])
        _kept.append(type(entries)(*(_resized("dh_kernel", entry) for entry in entries)))
        table[5] = ctypes.addressof(_kept[-1])
    return Native(_resized(f"dh_{kind}_api", ctypes.addressof(table)))


@hookimpl
def devicehub_device():
    return _table("device")


@hookimpl
def devicehub_allocator():
    return _table("allocator")


@hookimpl
def devicehub_kernels():
    return [_table("kernel")]
