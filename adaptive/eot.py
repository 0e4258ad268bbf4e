"""Expectation over transformation: loss gradients averaged over a purifier's random draws."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn

from robust.attacks.losses import Loss
from robust.batching import batches
from robust.defenses.purifier import Purifier
from robust.encoders.silence import EarlierSilences, trim_silences
from robust.noise import Noise


class Subject(NamedTuple):
    """What stays fixed about a clip while it is optimised."""

    name: str
    guidance: Tensor
    owner: Tensor
    decoy: Tensor | None


class View(NamedTuple):
    """A clip as an impostor may have it: one draw of the purifier, or None for unpurified."""

    clip: int
    draw: int | None
    weight: float


@dataclass(frozen=True)
class ExpectedLoss:
    """The mean loss over `draws` purifications, plus the weighted loss on the unpurified audio."""

    encoder: nn.Module
    loss: Loss
    purifier: Purifier
    draws: int
    unpurified_weight: float
    seed: int
    batch_samples: int
    earlier_silences: EarlierSilences | None = None

    def gradients(self, subjects: Sequence[Subject], audio: Sequence[Tensor], step: int) -> list[Tensor]:
        leaves = [row.detach().requires_grad_() for row in audio]
        if self.earlier_silences:
            self.earlier_silences.begin_step()
        with torch.enable_grad():
            for batch in batches(
                self.views(len(leaves)), lambda view: len(leaves[view.clip]), self.batch_samples
            ):
                total = self.batch_loss(batch, subjects, leaves, step)
                if total.requires_grad:
                    total.backward(inputs=leaves)
        return [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]

    def views(self, clips: int) -> list[View]:
        weights: list[tuple[int | None, float]] = [(draw, 1 / self.draws) for draw in range(self.draws)]
        if self.unpurified_weight:
            weights.append((None, self.unpurified_weight))
        return [View(clip, draw, weight) for clip in range(clips) for draw, weight in weights]

    def batch_loss(
        self, batch: list[View], subjects: Sequence[Subject], audio: list[Tensor], step: int
    ) -> Tensor:
        """A clip's draws share a purifier call, and every clip shares the encoder call."""
        rows: list[Tensor] = []
        for (clip, unpurified), group in groupby(batch, lambda view: (view.clip, view.draw is None)):
            if unpurified:
                rows.append(audio[clip])
                continue
            draws = [view.draw for view in group if view.draw is not None]
            noise = Noise.for_optimising(self.seed, subjects[clip].name, step, draws)
            rows += self.purifier.draws(audio[clip], subjects[clip].guidance, noise).unbind()
        embeddings = self.encoder(rows, self.earlier_silences or trim_silences)
        owners = torch.stack([subjects[view.clip].owner for view in batch])
        decoys = [decoy for view in batch if (decoy := subjects[view.clip].decoy) is not None]
        losses = self.loss(embeddings, owners, torch.stack(decoys) if decoys else None)
        return losses @ torch.tensor([view.weight for view in batch]).to(losses, non_blocking=True)
