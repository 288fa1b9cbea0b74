"""The cards' memory, which is the host's."""

from __future__ import annotations

import ctypes
import mmap
import os

from devicehub.plugin import Allocator

# System V's shared memory takes no file descriptor, of which a process may have only a thousand.
IPC_PRIVATE = IPC_RMID = 0
SHM_REMAP = 0o40000
libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(code := ctypes.get_errno(), f"cannot share memory: {os.strerror(code)}")
    return result


class Buffer(mmap.mmap):
    key = b""

    def attach(self, segment: int) -> None:
        """Put a shared segment's pages in the place of its own."""
        _checked(libc.shmat(segment, ctypes.byref(ctypes.c_char.from_buffer(self)), SHM_REMAP))
        self.key = b"%d" % segment


class HostMemory(Allocator):
    host_addressable = True

    def allocate(self, card: int, size: int) -> Buffer:
        try:
            return Buffer(-1, size, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(error.strerror) from error

    def share(self, card: int, buffer: Buffer) -> bytes:
        if not buffer.key:
            contents = buffer[:]
            segment = _checked(libc.shmget(IPC_PRIVATE, ctypes.c_size_t(len(buffer)), 0o600))
            try:
                buffer.attach(segment)
            finally:
                libc.shmctl(segment, IPC_RMID, None)  # it lasts until no process has it attached
            buffer[:] = contents
        return buffer.key

    def open_shared(self, card: int, key: bytes, size: int) -> Buffer:
        buffer = self.allocate(card, size)
        buffer.attach(int(key))
        return buffer
