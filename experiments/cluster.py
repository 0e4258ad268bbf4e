"""Spreading tasks over Ray. It restarts a task whose worker dies, and only this process writes the folder."""

import logging
import os
import pickle
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from robust.errors import InputError, RobustVoiceError, needs_extra
from robust.experiments.workers import Remote, Setup, work

RETRIES = 5


class Cluster:
    def __init__(self, ray: Any, device: str | None) -> None:
        self.ray, gpus = ray, ray.cluster_resources().get("GPU", 0)
        self.device = device or ("cuda" if gpus else "cpu")
        if self.device not in ("cpu", "cuda") or (self.device == "cuda" and not gpus):
            raise InputError(
                f"device {device}: with --ray, expected cpu or cuda, and the cluster has {gpus:g} GPUs"
            )


class RayWorkers(Remote):
    def __init__(self, cluster: Cluster, setup: Setup) -> None:
        self.ray, self.on_gpus = cluster.ray, cluster.device == "cuda"
        # Ray would start a new worker for each GPU task, and so load the models again.
        self.work = self.ray.remote(num_gpus=int(self.on_gpus), max_retries=RETRIES, max_calls=0)(work)
        self.setup = self.ray.put(pickle.dumps(setup))

    def submit(self, packed_call: bytes) -> Future[bytes]:
        future: Future[bytes] = self.work.remote(self.setup, packed_call).future()
        return future

    def room(self) -> int:
        return 2 * max(1, int(self.ray.cluster_resources().get("GPU" if self.on_gpus else "CPU", 0)))

    def work_done(self, finished: float) -> float:
        return finished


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
