"""Sharing tasks out among processes or over Ray, each worker loading its models once.

Light models compute on one thread in each process. That is quicker than sharing the cores, much quicker on a
busy machine, and makes the results independent of how many cores there are.
"""

import logging
import os
import pickle
import re
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import torch

from robust.audio import RATE
from robust.defenses.aligners.mfa import MFA
from robust.defenses.phonepure import PhonePuRe
from robust.defenses.phonepure.diffwave import DiffWave
from robust.defenses.phonepure.ncsnpp import ScoreRefiner
from robust.defenses.purifier import Purifier
from robust.devices import free_memory, keep_freed_memory, release_freed_memory
from robust.errors import InputError, RobustVoiceError, needs_extra
from robust.progress import Advance, log_to_console

type Job[Task, Result] = Callable[[Any, Task, Advance], Result]
"""A function of the models, a task and a progress counter: usually a method of the models' class."""

# Roughly the seconds that one core takes for a second of audio.
ENCODER_COST, ALIGNMENT_COST, PURIFICATION_COST, ATTEMPT_COST = 0.005, 0.04, 0.025, 0.045
REVERSAL_COST = 0.3
DRAW_COST = {"none": 0, "bpda": 0.015, "adjoint": 0.02, "surrogate": 0.025, "exact": 0.035}
WORTH_A_PROCESS = 5 * RATE  # in cost times samples: a little more than starting one takes
WORKER_BYTES = 3_000_000_000
LIGHT_MODELS = {"converter", "unfitted", "ge2e", "standin", "holdout", "cepstral", "linear"}
# Fixed, since rounding depends on which clips share a batch.
TASK_SECONDS = 10
BULK_SECONDS = 240  # to fill a GPU, or because MFA is slow to start
RAY_RETRIES = 5
_progress_queue: Any = None  # in a local worker, to its parent


def step_cost(gradient: str, eot: int) -> float:
    return ENCODER_COST + eot * DRAW_COST[gradient]


def moves_cost(moves: Sequence[str], draws: int) -> float:
    attempts = sum(1 if move in ("none", "reversal", "unmask") else draws for move in moves)
    # Chains share their start, up to and including a reversal.
    reversals = {found[0] for move in moves if (found := re.match(r".*\b(reversal|unmask)", move))}
    return ATTEMPT_COST * attempts + REVERSAL_COST * len(reversals)


def task_samples(device: torch.device, purifier: Purifier) -> int:
    uses_mfa = any(isinstance(p, PhonePuRe) and isinstance(p.aligner, MFA) for p in purifier.modules())
    return (BULK_SECONDS if uses_mfa or device.type != "cpu" else TASK_SECONDS) * RATE


def is_light(device: torch.device, purifiers: Iterable[Purifier], others: Iterable[str]) -> bool:
    """Whether each core can have its own copy of these purifiers, and of the models named in `others`."""
    parts = (part for purifier in purifiers for part in purifier.modules())
    is_large = any(isinstance(part, DiffWave | ScoreRefiner) for part in parts)
    return device.type == "cpu" and not is_large and set(others) <= LIGHT_MODELS


def process_count(asked: int | None, light: bool, cost: float, tasks: int) -> int:
    cores = min(torch.get_num_threads(), free_memory(torch.device("cpu")) // WORKER_BYTES) if light else 1
    return max(1, min(tasks, asked or min(cores, int(cost / WORTH_A_PROCESS))))


class Setup(NamedTuple):
    """What a worker needs to load the same models. Without `threads`, it uses every core."""

    load: Callable[[], Any]
    threads: int | None
    folder: Path


class Workers:
    """This process alone, with the models that it has loaded."""

    def __init__(self, models: Any) -> None:
        self.models = models

    def results[Task, Result](
        self, job: Job[Task, Result], tasks: Iterable[Task], advance: Advance
    ) -> Iterator[tuple[int, Result]]:
        """As they come, each with its task's number. Tasks are taken only as they are needed."""
        for number, task in enumerate(tasks):
            release_freed_memory()
            yield number, job(self.models, task, advance)

    def in_groups[Task, Result](
        self, job: Job[Task, Result], groups: Sequence[Sequence[Task]], advance: Advance
    ) -> list[list[Result]]:
        """Every result, laid out as the tasks are."""
        by_number = dict(self.results(job, (task for group in groups for task in group), advance))
        ordered = map(by_number.__getitem__, range(len(by_number)))
        return [list(islice(ordered, len(group))) for group in groups]


class RemoteWorkers(Workers):
    """`room()` tasks may be on their way at once. Without a `queue`, work counts once its task is back."""

    def __init__(
        self, submit: Callable[[bytes], Future[bytes]], room: Callable[[], int], queue: Any = None
    ) -> None:
        self.submit, self.room, self.queue = submit, room, queue

    def results[Task, Result](
        self, job: Job[Task, Result], tasks: Iterable[Task], advance: Advance
    ) -> Iterator[tuple[int, Result]]:
        # Bytes travel both ways, or torch would pass each tensor through shared memory.
        calls, running = (
            enumerate(cloudpickle.dumps((job, task)) for task in tasks),
            dict[Future[bytes], int](),
        )
        release_freed_memory()
        while True:
            for number, call in islice(calls, max(0, self.room() - len(running))):
                running[self.submit(call)] = number
            if not running:
                return
            for future in wait(running, 1, FIRST_COMPLETED).done:
                if isinstance(outcome := pickle.loads(future.result()), Exception):
                    raise outcome
                advance(outcome[1])
                yield running.pop(future), outcome[0]
            while self.queue and not self.queue.empty():
                advance(self.queue.get())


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
    """`models` are this process's own. They serve if `count` is under two, or if they cannot be copied."""
    keep_freed_memory()
    try:
        packed_setup = cloudpickle.dumps(setup) if count > 1 else None
    except (TypeError, RuntimeError, pickle.PicklingError):
        packed_setup = None  # a user's object may hold an open file or a lock
    with limited_threads(setup.threads):
        if not packed_setup:
            yield Workers(models)
            return
        import loky

        queue = loky.backend.get_context().SimpleQueue()
        # loky would take the memory that a worker keeps for a leak, and have it load its models again.
        environment = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
        pool = loky.ProcessPoolExecutor(
            count, initializer=start_worker, initargs=(queue, os.getpid()), env=environment
        )
        try:
            yield RemoteWorkers(partial(pool.submit, work, packed_setup), lambda: count + 1, queue)
        except loky.BrokenProcessPool as error:
            raise RobustVoiceError(
                "a worker died, perhaps for want of memory; rerun with fewer --workers"
            ) from error
        finally:
            pool.shutdown(kill_workers=True)


@contextmanager
def workers_for_files(
    models: Any, load: Callable[[], Any], asked: int | None, light: bool, cost: float, tasks: int
) -> Iterator[Workers]:
    """Work that is too small to share out keeps every thread, in this process."""
    shared_out = light and tasks > 1 and (asked or cost >= 2 * WORTH_A_PROCESS)
    setup = Setup(load, 1 if shared_out else None, Path.cwd())
    with local_workers(models, setup, process_count(asked, light, cost, tasks)) as workers:
        yield workers


def start_worker(queue: Any, parent: int) -> None:
    import psutil

    global _progress_queue
    _progress_queue = queue
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to report, and it ends its workers

    def exit_with_parent() -> None:
        with suppress(psutil.NoSuchProcess):
            while psutil.Process(parent).status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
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
    """In a worker: the result and the work that it has not yet reported, or an error for the user."""
    amounts: list[float] = []
    release_freed_memory()
    try:
        models, (job, task) = models_of(packed_setup), pickle.loads(packed_call)
        result = job(models, task, _progress_queue.put if _progress_queue else amounts.append)
        return cloudpickle.dumps((result, sum(amounts)))
    except (RobustVoiceError, OSError) as error:
        return pickle.dumps(error)


class Cluster:
    """Ray restarts a task whose worker dies."""

    def __init__(self, ray: Any, device: str | None) -> None:
        self.ray, gpus = ray, ray.cluster_resources().get("GPU", 0)
        self.device = device or ("cuda" if gpus else "cpu")
        if self.device not in ("cpu", "cuda") or (self.device == "cuda" and not gpus):
            raise InputError(
                f"device {device}: with --ray, expected cpu or cuda, and the cluster has {gpus:g} GPUs"
            )

    def size(self) -> int:
        return max(1, int(self.ray.cluster_resources().get("GPU" if self.device == "cuda" else "CPU", 0)))

    def workers(self, setup: Setup) -> Workers:
        # Without max_calls, Ray would start a new worker for each GPU task, and so load the models again.
        remote = self.ray.remote(num_gpus=int(self.device == "cuda"), max_retries=RAY_RETRIES, max_calls=0)(
            work
        )
        stored = self.ray.put(cloudpickle.dumps(setup))
        return RemoteWorkers(lambda call: remote.remote(stored, call).future(), lambda: 2 * self.size())


@contextmanager
def connected(address: str, device: str | None) -> Iterator[Cluster]:
    """`address` is a cluster's, or "local" for one that lasts as long as the command."""
    if address == "local":
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # so that it listens on loopback only
    else:
        os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "1")  # each waits 40 s for a dead cluster
    with needs_extra("ray"):
        import ray

    try:
        ray.init(address, include_dashboard=False, logging_level=logging.WARNING)
    except (ConnectionError, ImportError, ValueError) as error:
        raise InputError(f"--ray {address}: cannot connect ({error})") from error
    try:
        yield Cluster(ray, device)
    except ray.exceptions.RayError as error:
        raise RobustVoiceError(f"Ray failed: {str(error).strip().splitlines()[-1]}") from error
    finally:
        ray.shutdown()
