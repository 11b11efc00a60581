"""The memory that the CUDA backend itself holds on a device: copies of host arrays, and tables that stay."""

import collections
import contextlib
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from patchfold.core import cuda
from patchfold.core.cuda import check
from patchfold.core.dtypes import Array
from patchfold.core.errors import BackendError
from patchfold.core.view import Device
from patchfold.devices.gpu.staging import Transfer

# Eight 1024×1024 tables of float32, or a bias for each layer of a large network.
_TABLE_BYTES, _TABLES_KEPT = 32 * 2**20, 256
# The weights and the bias of the latest call stay, whatever their size.
_TABLES_OF_A_CALL = 2
# Room for the tables, and for copies the least that the driver maps.
_POOL_BYTES = _TABLE_BYTES + 32 * 2**20
# A CUDA graph refers to its kernels and tables for as long as it likes.
_captured: dict[int, Any] = {}


class Pool:
    """Allocates and frees in the order of a stream, so that the host does not wait.

    The device's own pool hands its memory back at every synchronisation, and is slow to get more.
    """

    def __init__(self, device: Device) -> None:
        self.api, self.device = cuda.driver(), device
        api, properties = self.api, self.api.CUmemPoolProps()
        properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = device.key
        self.handle = check(api.cuMemPoolCreate(properties))
        threshold = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        check(api.cuMemPoolSetAttribute(self.handle, threshold, api.cuuint64_t(_POOL_BYTES)))

    def allocate(self, size: int, stream: Any) -> int:
        returned = self.api.cuMemAllocFromPoolAsync(max(size, 1), self.handle, stream)
        return cuda.allocated(returned, size, self.device)

    def free(self, address: int, stream: Any) -> None:
        self.api.cuMemFreeAsync(address, stream)


class Heap:
    """For a GPU without memory pools, as some virtual ones are. Freeing waits."""

    def __init__(self, device: Device) -> None:
        self.api, self.device = cuda.driver(), device

    def allocate(self, size: int, stream: Any) -> int:
        return cuda.allocated(self.api.cuMemAlloc(max(size, 1)), size, self.device)

    def free(self, address: int, stream: Any) -> None:
        self.api.cuStreamSynchronize(stream)
        self.api.cuMemFree(address)


class Table:
    """Host values on the device, complete before any stream sees them.

    Once nothing refers to this object, they are freed behind the kernels that read them.
    """

    def __init__(self, memory: "Memory", key: Hashable, content: Array) -> None:
        self.api, self.device, self.key, self.size = memory.api, memory.device, key, content.nbytes
        self.address = memory.allocator.allocate(content.nbytes, memory.uploads)
        self._last_reads: dict[Hashable, Any] = {}
        weakref.finalize(self, memory.release, self.address, self._last_reads).atexit = False
        check(self.api.cuMemcpyHtoDAsync(self.address, content.ctypes.data, content.nbytes, memory.uploads))
        check(self.api.cuStreamSynchronize(memory.uploads))

    def mark_read(self, stream: int) -> None:
        """The work that is on ``stream`` now may read the table."""
        reader = stream, threading.get_ident()  # One handle stands for every thread's own default stream.
        if reader not in self._last_reads:
            with cuda.on(self.device):
                self._last_reads[reader] = cuda.new_event()
        check(self.api.cuEventRecord(self._last_reads[reader], stream))


def keep_for_kernels(stream: int, capturing: bool, kernels: Sequence[Any], tables: Sequence[Table]) -> None:
    """After launches that read these tables."""
    if capturing:
        _captured.update((id(each), each) for each in (*kernels, *tables))
    else:
        for table in tables:
            table.mark_read(stream)


class _Snapshot(NamedTuple):
    """Compared in full, but hashed by a sample: hashing every byte takes longer than uploading it."""

    data: bytes

    def __hash__(self) -> int:
        step = len(self.data) // 256 | 1  # An odd one visits each byte of an element in turn.
        return hash(self.data[::step])


class Memory:
    """Of one device, which must be current."""

    def __init__(self, device: Device) -> None:
        self.api, self.device = cuda.driver(), device
        self.allocator = (Pool if cuda.attribute(device, "MEMORY_POOLS_SUPPORTED") else Heap)(device)
        # Uploads never queue behind the caller's work. Releases do, so they have a stream of their own.
        flags = int(self.api.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self.uploads, self._releases = (check(self.api.cuStreamCreate(flags)) for _ in range(2))
        self._tables: collections.OrderedDict[Hashable, Table] = collections.OrderedDict()
        self._table_bytes, self._lock = 0, threading.Lock()

    def table(self, transfer: Transfer, address: int, constant: Hashable) -> Table:
        """A table is found by its bytes, unless it is a named ``constant``."""
        key = (constant, transfer) if constant else _Snapshot(transfer.outgoing(address).tobytes())
        with self._lock:
            if table := self._tables.get(key):
                self._tables.move_to_end(table.key)  # The same object needs no second comparison.
                return table
            content = (
                np.frombuffer(key.data, np.uint8) if type(key) is _Snapshot else transfer.outgoing(address)
            )
            with cuda.on(self.device):
                table = self._tables[key] = Table(self, key, content)
            self._table_bytes += table.size
            while self._is_over_budget():
                self._table_bytes -= self._tables.popitem(last=False)[1].size
            return table

    def _is_over_budget(self) -> bool:
        count = len(self._tables)
        return count > _TABLES_KEPT or (count > _TABLES_OF_A_CALL and self._table_bytes > _TABLE_BYTES)

    def release(self, address: int, last_reads: dict[Hashable, Any]) -> None:
        with contextlib.suppress(BackendError), cuda.on(self.device) as api:  # A forked child has no context.
            for event in last_reads.values():
                check(api.cuStreamWaitEvent(self._releases, event, 0))
                api.cuEventDestroy(event)
            self.allocator.free(address, self._releases)
