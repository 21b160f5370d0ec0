"""Recovery in place: survivors keep their process, and form a new process group."""

import contextlib
import gc
import importlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Generic, TypeVar

from . import _native, _progress
from ._abort import Connections, NcclAborts, deadline, release_frames
from ._progress import RingBroken, check_ring

_T = TypeVar("_T")
#: Matches a failed collective, for which gloo, and a checkpoint over gloo, raise a RuntimeError.
_COLLECTIVE_ERROR = re.compile(r"gloo|NCCL|by peer")
#: How long ranks wait for a fresh process to join. The supervisor's own timeouts come first.
_FORM_TIMEOUT = timedelta(minutes=30)
_TORCH_DEFAULTS = {
    # After an NCCL error torch would wait a minute for a dump, and the group with it.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    # A blocking communicator cannot be aborted while it forms.
    "TORCH_NCCL_USE_COMM_NONBLOCKING": "1",
}


class Ring:
    """This rank's place in one formation of the job. The default process group is its own."""

    def __init__(self, epoch: _native.Epoch, connections: Connections) -> None:
        self.rank, self.size = epoch.rank, epoch.size
        #: Rises with each recovery, and may skip numbers.
        self.epoch = epoch.number
        self._connections = connections

    def new_group(self, ranks: list[int], **options: Any) -> Any:
        """`torch.distributed.new_group`, for a group that is aborted with this ring."""
        with self._connections.collecting():
            return _distributed().new_group(ranks, **options)


def run(work: Callable[[Ring], _T], backend: str | None = None) -> _T:
    """Calls `work` with a new default process group after each fault, until all ranks return.

    Ranks are interrupted at different steps and one is a new process, so `work` must begin by
    restoring a checkpoint, and make anew whatever holds a process group, such as DDP. An exception
    of its own ends this rank, which is then replaced.
    """
    # Otherwise torch ends the process when NCCL fails.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    for name, value in _TORCH_DEFAULTS.items():
        os.environ.setdefault(name, value)
    _distributed()
    return _native.run(lambda epoch: _Attempt(epoch, work, backend))


def _distributed() -> Any:
    return importlib.import_module("torch.distributed")


class _Attempt(Generic[_T]):
    """One epoch. The native loop calls the methods in order, and `close` whatever happens."""

    def __init__(
        self, epoch: _native.Epoch, work: Callable[[Ring], _T], backend: str | None
    ) -> None:
        self._epoch, self._work, self._backend = epoch, work, backend
        self._host = os.environ.get("MASTER_ADDR", "127.0.0.1")
        self._store: Any = None
        self._results: list[_T] = []
        self._failure: BaseException | None = None
        self._connections = Connections()
        self._nccl_aborts = NcclAborts(_distributed())
        self._is_closed = False
        self._lock = threading.Lock()
        _progress.epoch = epoch
        threading.Thread(target=self._watch, name="ringkeeper", daemon=True).start()

    def open_store(self) -> int:
        """Starts this epoch's store on rank 0. An old one would hold dead peers' addresses."""
        if self._epoch.rank != 0:
            return 0
        self._store = self._connect(0)
        return int(self._store.port)

    def form(self, port: int) -> None:
        with self._deferring_errors(), self._connections.collecting():
            self._store = self._store or self._connect(port)
            _distributed().init_process_group(
                self._backend, store=self._store, rank=self._epoch.rank, world_size=self._epoch.size
            )

    def work(self) -> None:
        if not self._failure:
            with self._deferring_errors():
                check_ring()
                self._results.append(self._work(Ring(self._epoch, self._connections)))

    def close(self) -> None:
        is_broken = not self._results or self._epoch.is_over(0)
        if is_broken:
            self._abort()
        with self._lock:
            self._is_closed = True
        _progress.epoch = None
        if self._nccl_aborts.have_started:
            # The aborts wait for CUDA graphs, which only a cycle of garbage may still hold.
            gc.collect()
            self._nccl_aborts.join()
        if _distributed().is_initialized():
            with deadline("destroying the groups") if is_broken else contextlib.nullcontext():
                _distributed().destroy_process_group()
        # torch names groups by this count, which a failed start leaves raised. A survivor would
        # then look for its peers under another name than a fresh rank does.
        _distributed().distributed_c10d._world.group_count = 0
        self._store = None
        if self._epoch.is_over(0):
            # Drop the error, whose traceback holds the old model. The next attempt needs that
            # memory.
            self._failure = None
            gc.collect()

    def result(self) -> _T:
        if self._results:
            return self._results[0]
        raise self._failure or RingBroken

    def _connect(self, port: int) -> Any:
        is_host = self._epoch.rank == 0
        return _distributed().TCPStore(
            self._host, port, self._epoch.size, is_host, _FORM_TIMEOUT, wait_for_workers=False
        )

    @contextlib.contextmanager
    def _deferring_errors(self) -> Iterator[None]:
        """Keeps an error for later if a peer's fault may have caused it, and raises any other."""
        try:
            yield
        except BaseException as error:
            is_collective_error = isinstance(error, _distributed().DistError) or (
                isinstance(error, RuntimeError) and _COLLECTIVE_ERROR.search(str(error))
            )
            is_deferred = isinstance(error, (Exception, RingBroken)) and (
                is_collective_error or self._epoch.is_over(0)
            )
            self._failure = error
            # Peers that wait for this rank must fail too.
            self._abort()
            if self._nccl_aborts.have_started:
                release_frames(error)
            if not is_deferred:
                raise

    def _watch(self) -> None:
        while not self._is_closed:
            if not self._epoch.is_over(0.5):
                continue
            self._abort_while(lambda: not self._connections.is_collecting)
            if self._connections.is_collecting:
                # A group that is still forming has no handle by which to abort it.
                with deadline("making a process group in an ended ring"):
                    self._abort_while(lambda: self._connections.is_collecting)

    def _abort_while(self, condition: Callable[[], bool]) -> None:
        """Keeps aborting, since the program may still be opening connections."""
        while not self._is_closed and condition():
            self._abort()
            time.sleep(0.1)

    def _abort(self) -> None:
        with self._lock:
            if not self._is_closed:
                self._connections.shut_down()
                self._nccl_aborts.start(self._failure)
