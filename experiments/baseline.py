"""The published method's gradient step, which our speed is measured against."""

import torch
from torch import Tensor, nn

from robust.adaptive.eot import Subject
from robust.attacks.losses import attackvc_loss
from robust.defenses.purifier import Purifier
from robust.noise import Noise


def published_gradient(
    purifier: Purifier, encoder: nn.Module, subject: Subject, audio: Tensor, eot: int, seed: int, step: int
) -> Tensor:
    """BPDA+EOT on AttackVC's loss: one draw at a time, eagerly, in the models' own precision."""
    total = torch.zeros_like(audio)
    for draw in range(eot):
        with torch.no_grad():
            purified = purifier.draws(
                audio, subject.guidance, Noise.for_optimising(seed, subject.name, step, [draw])
            )
        leaf = purified[0].requires_grad_()
        total += torch.autograd.grad(
            attackvc_loss(
                encoder([leaf]), subject.owner[0], subject.decoy[0] if subject.decoy else None
            ).sum(),
            leaf,
        )[0]
    return total / eot
