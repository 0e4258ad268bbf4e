"""Replayable noise: every sample is a function of its address, never of the batch."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


def seed_for(*address: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(address).encode(), digest_size=7).digest(), "big")


def generator_for(*address: object, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(seed_for(*address))


@dataclass(frozen=True)
class Noise:
    """The noise of a batch of purifications, with one seed for each row."""

    seeds: Sequence[int]

    @classmethod
    def for_optimising(cls, seed: int, clip: str, step: int, draws: Iterable[int]) -> "Noise":
        return cls([seed_for("optimise", seed, clip, step, draw) for draw in draws])

    @classmethod
    def for_scoring(cls, seed: int, clip: str, draws: Iterable[int]) -> "Noise":
        """A stream that no optimiser sees, even under the same seed."""
        return cls([seed_for("score", seed, clip, draw) for draw in draws])

    def like(self, batch: Tensor, slot: str) -> Tensor:
        """Standard normal noise shaped like `batch`. The same slot gives the same noise again."""
        noise = torch.empty(batch.shape, dtype=torch.float32, device=batch.device)
        for row, seed in zip(noise, self.seeds, strict=True):
            row.normal_(generator=generator_for(seed, slot, device=batch.device))
        return noise.to(batch.dtype)

    def shares(self, slot: str) -> list[float]:
        """A uniform number in [0, 1) for each row."""
        return [seed_for(seed, slot) / 2**56 for seed in self.seeds]
