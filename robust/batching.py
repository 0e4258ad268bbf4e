"""Cutting work into batches that fit memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch

from robust.audio import RATE

Item = TypeVar("Item")
CPU_SECONDS = 48  # more is no quicker: activations leave the cache
BYTES_PER_SECOND = 30e6  # an exact float32 gradient through `compact` and GE2E, with room to spare


def batch_samples(device: torch.device) -> int:
    """How much audio goes through the networks at once."""
    if device.type == "cuda":
        # By total memory, not free: equal batches give equal bits from run to run.
        return int(torch.cuda.get_device_properties(device).total_memory / 2 / BYTES_PER_SECOND * RATE)
    return CPU_SECONDS * RATE


def batches(items: Iterable[Item], size: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """Consecutive items whose sizes add up to `limit` at most. A larger item goes alone."""
    batch: list[Item] = []
    total = 0
    for item in items:
        if batch and total + size(item) > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size(item)
    if batch:
        yield batch
