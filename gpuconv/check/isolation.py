"""Running cases in worker processes, so that a kernel that crashes or hangs costs only its own case."""

import multiprocessing
import traceback
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


class Crash(NamedTuple):
    """Stands for the result of a case that raised, hung or killed its process."""

    message: str


def _attempt(work: Callable[[Item], Result], item: Item) -> Result | Crash:
    try:
        return work(item)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return Crash(f"{type(error).__name__}: {str(error).strip()} ({frame.filename}:{frame.lineno})")


def context_survives() -> bool:
    """After a kernel faults, every later CUDA call of the process fails."""
    return not torch.cuda.is_initialized() or _attempt(torch.cuda.synchronize, None) is None


def _serve(work: Callable[[Any], Any], pipe: Connection) -> None:
    torch.set_num_threads(1)  # The workers share the cores.
    pipe.send("ready")
    while True:
        try:
            item = pipe.recv()
        except EOFError:
            return
        pipe.send((_attempt(work, item), context_survives()))


class _Worker:
    """A process that starts on first use, and again after it is lost."""

    def __init__(self, work: Callable[[Any], Any], timeout: float) -> None:
        self._work, self._timeout = work, timeout
        self._process: Any = None

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self._pipe, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(self._work, theirs))
        process.start()
        self._process = process
        theirs.close()
        self._pipe.recv()

    def call(self, item: Any) -> Any:
        try:
            if self._process is None:
                self._start()
            self._pipe.send(item)
            if self._pipe.poll(self._timeout):
                result, usable = self._pipe.recv()
            else:
                result, usable = Crash(f"no result after {self._timeout:g} s: a hang, or raise --timeout"), False
        except (EOFError, ConnectionError):
            self._process.join()
            result, usable = Crash(f"the process died with status {self._process.exitcode}"), False
        if not usable:
            self.kill()
            self._process.join()
            self._process = None
        return result

    def finish(self) -> None:
        """An orderly exit, since compute-sanitizer counts a killed process as an error."""
        if self._process:
            self._pipe.close()
            self._process.join(self._timeout)

    def kill(self) -> None:
        if process := self._process:
            process.kill()


def run_isolated(
    work: Callable[[Item], Result], items: Sequence[Item], jobs: int, timeout: float
) -> Generator[Result | Crash, None, None]:
    """The results, in order. `work` and the items must pickle. With no jobs, everything runs in this process."""
    if jobs == 0:
        yield from (_attempt(work, item) for item in items)
        return
    workers = [_Worker(work, timeout) for _ in range(jobs)]
    idle: SimpleQueue[_Worker] = SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def call(item: Item) -> Any:
        worker = idle.get()
        try:
            return worker.call(item)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(jobs)
    try:
        yield from threads.map(call, items)
        list(threads.map(_Worker.finish, workers))
    finally:
        # The first round of kills ends the cases in flight; the second, a process that was only starting.
        for wait in (False, True):
            threads.shutdown(wait, cancel_futures=True)
            for worker in workers:
                worker.kill()
