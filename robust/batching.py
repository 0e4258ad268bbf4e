"""Cutting work into batches that fit memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch

from robust.devices import working_memory

Item = TypeVar("Item")
BYTES_PER_SAMPLE = 1800  # an exact float32 gradient through `compact` and GE2E


def batch_samples(device: torch.device, purifier_bytes_per_sample: int = 0) -> int:
    """How much audio goes through the networks at once."""
    return working_memory(device) // max(BYTES_PER_SAMPLE, purifier_bytes_per_sample)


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
