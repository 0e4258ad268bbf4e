"""Spreading tasks over Ray. It restarts a task whose worker dies, and only this process writes the folder."""

import logging
import os
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from robust.errors import InputError, RobustVoiceError, needs_extra
from robust.experiments.tasks import Result, Task
from robust.experiments.workers import Setup, gathered, work

RETRIES = 5


class Cluster:
    def __init__(self, ray: Any, device: str | None) -> None:
        self.ray, gpus = ray, ray.cluster_resources().get("GPU", 0)
        self.device = device or ("cuda" if gpus else "cpu")
        if self.device not in ("cpu", "cuda") or (self.device == "cuda" and not gpus):
            raise InputError(
                f"device {device}: with --ray, expected cpu or cuda, and the cluster has {gpus:g} GPUs"
            )

    def slots(self) -> int:
        return max(1, int(self.ray.cluster_resources().get("GPU" if self.device == "cuda" else "CPU", 0)))

    def results(self, tasks: Iterable[Task], setup: Setup) -> Iterator[tuple[Task, Result]]:
        # Ray would start a new worker for each GPU task, and so load the models again.
        remote = self.ray.remote(num_gpus=int(self.device == "cuda"), max_retries=RETRIES, max_calls=0)(work)
        shared = self.ray.put(pickle.dumps(setup))
        try:
            yield from gathered(
                tasks,
                lambda task: remote.remote(shared, task).future(),
                lambda: 2 * self.slots(),
                lambda: None,
            )
        except self.ray.exceptions.RayError as error:
            raise RobustVoiceError(f"Ray failed: {str(error).strip().splitlines()[-1]}") from error


@contextmanager
def connected(address: str, device: str | None) -> Iterator[Cluster]:
    """`address` is a cluster's, or "local" for one that lasts as long as the command."""
    if address == "local":
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # so that it listens on loopback only
    with needs_extra("ray"):
        import ray

    try:
        ray.init(address, include_dashboard=False, logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"--ray {address}: cannot connect ({error})") from error
    try:
        yield Cluster(ray, device)
    finally:
        ray.shutdown()
