"""Cuts a source's rows into chunks, and has them encoded by one process for each core, in order."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from itertools import chain, islice

from stillhouse.data.records import NeedsMainProcess, Problem, Record
from stillhouse.data.writing import Part
from stillhouse.errors import StillhouseError

CHUNK_ROWS, CHUNK_SIZE = 256, 500_000
CHUNK_PIECES = 4  # of one document. A longer one is a stream, which the tokenizer's own threads encode
MAX_WORKERS = 32  # one process reads for all, and cannot feed more
SERIAL_CHUNKS = 2  # a small source is done before workers would have started
THREADS = "TOKENIZERS_PARALLELISM"

Chunk = Iterable[Record | Problem]
Encode = Callable[[Chunk], Iterator[Part]]

_encode: Encode  # in a worker


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def chunked(records: Iterator[Record | Problem]) -> Iterator[Chunk]:
    """Lists of rows, or the stream of one long document's pieces. None depends on another."""
    chunk: list[Record | Problem] = []
    size = 0
    for record in records:
        rows = [record]
        if isinstance(record, Record) and record.continues:
            rest = _rest_of_document(records)
            rows += islice(rest, CHUNK_PIECES)
            if len(rows) > CHUNK_PIECES:
                yield from [chunk] if chunk else []
                chunk, size = [], 0
                yield chain(rows, rest)
                deque(rest, maxlen=0)  # a chunk that was done before the kill is not read
                continue
        chunk += rows
        size += sum(row.size for row in rows if isinstance(row, Record))
        if len(chunk) >= CHUNK_ROWS or size >= CHUNK_SIZE:
            yield chunk
            chunk, size = [], 0
    yield from [chunk] if chunk else []


def _rest_of_document(records: Iterator[Record | Problem]) -> Iterator[Record | Problem]:
    for record in records:
        yield record
        if not (isinstance(record, Record) and record.continues):
            return


def encoded(chunks: Iterable[Chunk], encode: Encode) -> Generator[Part]:
    """Workers are forked, as a tokenizer would take seconds to load in each. Only Linux can do that safely."""
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    workers = min(cores(), MAX_WORKERS) if can_fork else 1
    waiting: deque[Chunk] = deque()
    futures: deque[Future[list[Part]]] = deque()  # one for each waiting chunk, once there are workers

    def oldest() -> Iterable[Part]:
        chunk = waiting.popleft()
        if not futures or isinstance((future := futures.popleft()).exception(), NeedsMainProcess):
            return encode(chunk)
        return future.result()

    with _death_explained(), _old_objects_frozen(), ExitStack() as stack:
        pool = None
        for chunk in chunks:
            is_ours = workers == 1 or not isinstance(chunk, list)
            while len(waiting) > (0 if is_ours else 2 * workers):
                yield from oldest()
            if is_ours:
                yield from encode(chunk)
                continue
            waiting.append(chunk)
            if pool is None and len(waiting) > SERIAL_CHUNKS:
                pool = _start(workers, encode)
                stack.callback(pool.shutdown, cancel_futures=True)
            if pool:
                futures.extend([pool.submit(_work, one) for one in islice(waiting, len(futures), None)])
        while waiting:
            yield from oldest()


@contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """The garbage collector would walk all of torch's and transformers' objects, and a worker would copy them."""
    if gc.get_freeze_count():  # the program has seen to it
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _start(workers: int, encode: Encode) -> ProcessPoolExecutor:
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _prepare, (encode,))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads, none of which a worker needs
        before = os.environ.get(THREADS)
        os.environ[THREADS] = "false"  # a tokenizer's threads do not survive a fork
        try:
            pool.submit(int)  # the first task starts them all
        finally:
            del os.environ[THREADS]
            os.environ.update({} if before is None else {THREADS: before})
    return pool


@contextmanager
def _death_explained() -> Iterator[None]:
    try:
        yield
    except BrokenProcessPool:
        raise StillhouseError(
            "A process that was indexing the data has died, perhaps for lack of memory. Run the command again: "
            "it goes on from here. `taskset -c 0-3` before it limits the number of processes."
        ) from None


def _prepare(encode: Encode) -> None:
    global _encode
    _encode = encode
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # a thread pool does not survive a fork
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """An orphan would keep the store's lock, which it has inherited."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _work(chunk: Chunk) -> list[Part]:
    return list(_encode(chunk))
