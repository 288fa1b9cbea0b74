"""The cards' memory, which is the host's."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref

from devicehub.plugin import Allocator

MAP_FIXED = 0x10


class Buffer(mmap.mmap):
    #: Where other processes find it, once it is shared.
    path: bytes | None = None


class HostMemory(Allocator):
    host_addressable = True

    def allocate(self, card: int, size: int) -> Buffer:
        try:
            return Buffer(-1, size, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(error.strerror) from error

    def share(self, card: int, buffer: Buffer) -> bytes:
        """Put the pages of an anonymous file in the place of the buffer's."""
        if buffer.path is None:
            file = os.memfd_create("cpu_ref")
            weakref.finalize(buffer, os.close, file)
            with open(file, "wb", closefd=False) as writer:
                writer.write(buffer)
            start = ctypes.byref(ctypes.c_char.from_buffer(buffer))
            how = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | MAP_FIXED
            libc = ctypes.CDLL(None, use_errno=True)
            if libc.mmap(start, ctypes.c_size_t(len(buffer)), *how, file, ctypes.c_long()) == -1:
                raise OSError(ctypes.get_errno(), "cannot share a buffer")
            buffer.path = f"/proc/{os.getpid()}/fd/{file}".encode()
        return buffer.path

    def open_shared(self, card: int, key: bytes, size: int) -> Buffer:
        with open(key, "r+b") as file:
            return Buffer(file.fileno(), size)
