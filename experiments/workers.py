"""Where tasks run: in this process, in one process for each core, or on Ray.

The built-in models compute on one thread wherever they run. That is quicker than sharing the cores, and it
makes the results independent of how many there are.
"""

import multiprocessing
import os
import pickle
import threading
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from robust.devices import free_memory
from robust.errors import InputError, RobustVoiceError
from robust.experiments.cells import Plan
from robust.experiments.identity import identity
from robust.experiments.lab import Lab
from robust.experiments.tasks import Result, Task
from robust.progress import Advance, ignore, log_to_console

WORKER_BYTES = 3_000_000_000
_work_done: Any = None  # in a local worker, the counter that its parent watches


class Setup(NamedTuple):
    """What a worker needs to build the same lab."""

    options: Namespace
    device: str
    threads: int | None
    folder: Path
    plan: Plan
    identity: dict[str, str]


@contextmanager
def limited_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@lru_cache(1)
def lab_of(packed_setup: bytes) -> Lab:
    setup: Setup = pickle.loads(packed_setup)
    log_to_console()
    torch.set_num_threads(setup.threads or torch.get_num_threads())
    if setup.folder.is_dir():
        os.chdir(setup.folder)
    lab = Lab(setup.options, torch.device(setup.device))
    if differing := [
        name for name, found in identity(lab, setup.plan).items() if found != setup.identity.get(name)
    ]:
        raise InputError(f"a worker has other {', '.join(differing)}; give every machine the same files")
    return lab


def work(packed_setup: bytes, packed_task: bytes) -> bytes:
    """Bytes both ways, or torch would pass each tensor through shared memory."""
    try:
        return pickle.dumps(
            lab_of(packed_setup).run(pickle.loads(packed_task), report if _work_done else ignore)
        )
    except (RobustVoiceError, OSError) as error:
        return pickle.dumps(error)


def report(amount: float) -> None:
    with _work_done.get_lock():
        _work_done.value += amount


def start_worker(work_done: Any) -> None:
    global _work_done
    _work_done = work_done

    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def gathered(
    tasks: Iterable[Task],
    submit: Callable[[bytes], Future[bytes]],
    ahead: Callable[[], int],
    poll: Callable[[], None],
) -> Iterator[tuple[Task, Result]]:
    """Results as they come. Only `ahead()` tasks are loaded at a time."""
    waiting, running = iter(tasks), dict[Future[bytes], Task]()
    while True:
        while len(running) < ahead() and (task := next(waiting, None)):
            running[submit(pickle.dumps(task))] = task
        if not running:
            return
        for future in wait(running, 1, FIRST_COMPLETED).done:
            if isinstance(result := pickle.loads(future.result()), Exception):
                raise result
            yield running.pop(future), result
        poll()


def usable_cores() -> int:
    return max(1, min(torch.get_num_threads(), free_memory(torch.device("cpu")) // WORKER_BYTES))


def in_processes(
    tasks: Iterable[Task], setup: Setup, count: int, advance: Advance
) -> Iterator[tuple[Task, Result]]:
    context, packed = multiprocessing.get_context("spawn"), pickle.dumps(setup)
    work_done, workers = context.Value("d", 0.0), set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(count, context, start_worker, (work_done,))

    def poll() -> None:
        with work_done.get_lock():
            amount, work_done.value = work_done.value, 0.0
        advance(amount)

    try:
        yield from gathered(tasks, lambda task: pool.submit(work, packed, task), lambda: count + 1, poll)
    except BrokenProcessPool as error:
        raise RobustVoiceError(
            "a worker died, perhaps for want of memory; rerun with fewer --workers"
        ) from error
    finally:
        for worker in set(multiprocessing.active_children()) - workers:
            worker.terminate()
        pool.shutdown(cancel_futures=True)
