"""Deciding whether a recording is an enrolled speaker."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from robust.batching import batch_samples, batches
from robust.devices import choose_device
from robust.encoders.ge2e import GE2E


class Verifier:
    """Cosine scoring of GE2E embeddings, always in float32. Scores from `threshold` up are accepted."""

    def __init__(self, device: str | torch.device | None = None) -> None:
        self.device = choose_device(device)
        self.encoder = GE2E().to(self.device)
        self.name, self.threshold = self.encoder.name, self.encoder.threshold

    @torch.no_grad()
    def embed(self, recordings: Sequence[Tensor]) -> Tensor:
        """A unit vector for each recording, on the CPU."""
        groups = batches(recordings, len, batch_samples(self.device))
        embeddings = [self.encoder([audio.to(self.device) for audio in group]) for group in groups]
        return F.normalize(torch.cat(embeddings), dim=1).cpu()

    def similarity(self, first: Tensor, second: Tensor) -> float:
        return float(self.embed([first, second]).prod(0).sum())
