"""The L∞ budget."""

import torch
from torch import Tensor


def allowed_range(audio: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The lowest and highest value of each sample: within eps and [-1, 1], even after rounding."""

    def bound(offset: float) -> Tensor:
        rounded = (audio.double() + offset).to(audio.dtype)
        overshoots = (rounded.double() - audio.double()).abs() > eps
        return torch.where(overshoots, rounded.nextafter(audio), rounded).clamp(-1, 1)

    return bound(-eps), bound(eps)
