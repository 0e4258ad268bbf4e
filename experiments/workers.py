"""Running jobs on a set of models that is loaded once: in this process, or in each of several."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import torch

from robust.devices import keep_freed_memory
from robust.errors import RobustVoiceError
from robust.progress import Advance, log_to_console

Task = TypeVar("Task")
Result = TypeVar("Result")
Job = Callable[[Any, Task, Advance], Result]
"""A function of the models, a task and a progress counter: usually a method of the models' class."""
_work_done: Any = None  # in a local worker, the counter that its parent watches


class Setup(NamedTuple):
    """What a worker needs to load the same models. Without `threads`, it uses every core."""

    load: Callable[[], Any]
    threads: int | None
    folder: Path


class Workers(ABC):
    @abstractmethod
    def each(
        self, job: Job[Task, Result], tasks: Iterable[Task], advance: Advance
    ) -> Iterator[tuple[int, Result]]:
        """Results as they come, each with its task's number. Tasks are taken only as they are needed."""

    def in_groups(
        self, job: Job[Task, Result], groups: Sequence[Sequence[Task]], advance: Advance
    ) -> list[list[Result]]:
        """Every result, laid out as the tasks are."""
        found = dict(self.each(job, (task for group in groups for task in group), advance))
        ordered = map(found.__getitem__, range(len(found)))
        return [list(islice(ordered, len(group))) for group in groups]


class ThisProcess(Workers):
    def __init__(self, models: Any) -> None:
        self.models = models

    def each(
        self, job: Job[Task, Result], tasks: Iterable[Task], advance: Advance
    ) -> Iterator[tuple[int, Result]]:
        return enumerate(job(self.models, task, advance) for task in tasks)


class Remote(Workers):
    """Bytes travel both ways, or torch would pass each tensor through shared memory."""

    @abstractmethod
    def submit(self, packed_call: bytes) -> Future[bytes]: ...

    @abstractmethod
    def room(self) -> int:
        """How many tasks may be on their way."""

    @abstractmethod
    def work_done(self, finished: float) -> float:
        """Since the last call, in which tasks that reported `finished` in all came back."""

    def each(
        self, job: Job[Task, Result], tasks: Iterable[Task], advance: Advance
    ) -> Iterator[tuple[int, Result]]:
        calls, running = enumerate(pickle.dumps((job, task)) for task in tasks), dict[Future[bytes], int]()
        while True:
            for number, call in islice(calls, max(0, self.room() - len(running))):
                running[self.submit(call)] = number
            if not running:
                return
            finished = 0.0
            for future in wait(running, 1, FIRST_COMPLETED).done:
                if isinstance(outcome := pickle.loads(future.result()), Exception):
                    raise outcome
                finished += outcome[1]
                yield running.pop(future), outcome[0]
            advance(self.work_done(finished))


class Processes(Remote):
    def __init__(self, setup: Setup, count: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.setup, self.count, self.counter = pickle.dumps(setup), count, context.Value("d", 0.0)
        self.pool = ProcessPoolExecutor(count, context, start_worker, (self.counter,))

    def submit(self, packed_call: bytes) -> Future[bytes]:
        # A worker that starts here would run a user's script again, and it needs nothing from it.
        script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            return self.pool.submit(work, self.setup, packed_call)
        finally:
            sys.modules["__main__"] = script

    def room(self) -> int:
        return self.count + 1

    def work_done(self, finished: float) -> float:
        with self.counter.get_lock():
            amount, self.counter.value = self.counter.value, 0.0
        return float(amount)


@contextmanager
def limited_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def local_workers(models: Any, setup: Setup, count: int) -> Iterator[Workers]:
    """`models` are this process's own, which serve if `count` is under two."""
    keep_freed_memory()
    with limited_threads(setup.threads):
        if count < 2:
            yield ThisProcess(models)
            return
        others, processes = set(multiprocessing.active_children()), Processes(setup, count)
        try:
            yield processes
        except BrokenProcessPool as error:
            raise RobustVoiceError(
                "a worker died, perhaps for want of memory; rerun with fewer --workers"
            ) from error
        finally:
            for worker in set(multiprocessing.active_children()) - others:
                worker.terminate()
            processes.pool.shutdown(cancel_futures=True)


def start_worker(work_done: Any) -> None:
    global _work_done
    _work_done = work_done
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to report, and it ends its workers

    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


@lru_cache(1)
def models_of(packed_setup: bytes) -> Any:
    setup: Setup = pickle.loads(packed_setup)
    log_to_console()
    keep_freed_memory()
    torch.set_num_threads(setup.threads or torch.get_num_threads())
    if setup.folder.is_dir():
        os.chdir(setup.folder)
    return setup.load()


def work(packed_setup: bytes, packed_call: bytes) -> bytes:
    """In a worker: the result and the work that it reported, or an error for the user."""
    amounts = []

    def advance(amount: float) -> None:
        amounts.append(amount)
        if _work_done:
            with _work_done.get_lock():
                _work_done.value += amount

    try:
        job, task = pickle.loads(packed_call)
        return pickle.dumps((job(models_of(packed_setup), task, advance), sum(amounts)))
    except (RobustVoiceError, OSError) as error:
        return pickle.dumps(error)
