"""The CUDA runtime under Polygraphy, in host memory, with a clock that only its own work moves."""

import ctypes
from unittest.mock import create_autospec

from polygraphy.cuda import cuda

UPLOAD_SECONDS = 0.003
DOWNLOAD_SECONDS = 0.005


class Device:
    """As on a GPU, nothing that is put on a stream has happened until the stream is synchronized."""

    def __init__(self, monkeypatch):
        self.memory = {}
        self.queue = []
        self.clock = 0.0
        runtime = create_autospec(cuda.Cuda, instance=True)
        runtime.create_stream.return_value = 1
        runtime.malloc.side_effect = self._allocate
        runtime.free.side_effect = lambda ptr: self.memory.pop(ptr) if ptr else None
        runtime.memcpy.side_effect = self._copy
        runtime.stream_synchronize.side_effect = self.synchronize
        monkeypatch.setattr(cuda, "G_CUDA", runtime)

    def enqueue(self, work, seconds):
        self.queue.append((work, seconds))

    def _allocate(self, nbytes):
        block = ctypes.create_string_buffer(nbytes)
        self.memory[ctypes.addressof(block)] = block
        return ctypes.addressof(block)

    def _copy(self, dst, src, nbytes, kind, stream_ptr=None):
        upload = kind is cuda.MemcpyKind.HostToDevice
        assert nbytes <= len(self.memory[dst if upload else src])
        self.enqueue(lambda: ctypes.memmove(dst, src, nbytes), UPLOAD_SECONDS if upload else DOWNLOAD_SECONDS)

    def synchronize(self, ptr):
        while self.queue:
            work, seconds = self.queue.pop(0)
            work()
            self.clock += seconds
