"""The one descent loop."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from robust.attacks.budget import allowed_range
from robust.attacks.rules import Rule
from robust.corpus import Clip
from robust.errors import GradientError
from robust.noise import generator_for

Gradients = Callable[[list[Tensor], int], list[Tensor]]


def random_start(clip: Clip, seed: int) -> Tensor:
    return torch.randn(len(clip.audio), generator=generator_for("start", seed, clip.name))


def descend(
    clips: Sequence[Clip],
    gradients: Gradients,
    rule_type: type[Rule],
    eps: float,
    steps: int,
    seed: int,
    device: torch.device,
) -> list[Tensor]:
    """Perturb the clips within eps. `gradients(audio, step)` gives the loss gradient of each."""
    audio = pad_sequence([clip.audio for clip in clips], batch_first=True).to(device)
    low, high = allowed_range(audio, eps)
    start = pad_sequence([random_start(clip, seed) for clip in clips], batch_first=True)
    rule = rule_type(start.to(device), eps, steps)

    def perturbed() -> list[Tensor]:
        rows = (audio + eps * rule.perturbation()).clamp(low, high)
        return [row[: len(clip.audio)] for row, clip in zip(rows, clips, strict=True)]

    for step in range(steps):
        gradient = pad_sequence(gradients(perturbed(), step), batch_first=True)
        check_gradient(gradient, clips)
        rule.update(gradient, step)
    return [row.cpu().clone() for row in perturbed()]


def check_gradient(gradient: Tensor, names: Sequence[object]) -> None:
    for size, name in zip(gradient.abs().sum(1).tolist(), names, strict=True):
        if not 0 < size < float("inf"):
            fault = "zero" if size == 0 else "not finite"
            raise GradientError(f"{name}: the loss gradient is {fault}, so a result would mean nothing")
