"""The one descent loop."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from robust.attacks.budget import Budget
from robust.attacks.rules import Rule
from robust.corpus import Clip
from robust.errors import GradientError
from robust.noise import generator_for


class Measured(NamedTuple):
    """What a step saw: each holds a value for each clip."""

    gradients: list[Tensor]
    loss: Tensor
    owner_similarity: Tensor


Objective = Callable[[list[Tensor], int], Measured]
Penalty = Callable[[Tensor], Tensor]
"""A cost of what is added to one clip."""


def random_start(clip: Clip, seed: int) -> Tensor:
    return torch.randn(len(clip.audio), generator=generator_for("start", seed, clip.name))


def with_random_signs(clip: Clip, budget: Budget, seed: int) -> Clip:
    """The control: noise that spends the whole budget."""
    allowance = budget.on(clip.audio)
    return clip.with_audio(allowance.perturbed(allowance.change(random_start(clip, seed).sign())))


class Descent:
    """Clips that are perturbed side by side. `objective(audio, step)` gives the loss gradient of each."""

    def __init__(
        self, clips: Sequence[Clip], budget: Budget, objective: Objective, seed: int, device: torch.device
    ) -> None:
        self.clips, self.objective, self.steps_taken = clips, objective, count()
        self.allowances = [budget.on(clip.audio.to(device)) for clip in clips]
        self.starts = [random_start(clip, seed).to(device) for clip in clips]
        self.history: list[Measured] = []

    def rules(self, rule: type[Rule], steps: int) -> list[Rule]:
        return [rule(*given, steps) for given in zip(self.starts, self.allowances, strict=True)]

    @torch.enable_grad()
    def run(self, rules: Sequence[Rule], steps: int, penalties: Sequence[Penalty] = ()) -> list[Tensor]:
        """Step each clip's rule, and return the audio that they reach."""
        for step in range(steps):
            positions = [rule.position.detach().requires_grad_() for rule in rules]
            changes = [each.change(at) for each, at in zip(self.allowances, positions, strict=True)]
            audio = [each.perturbed(by.detach()) for each, by in zip(self.allowances, changes, strict=True)]
            measured = self.objective(audio, next(self.steps_taken))
            check_gradient(measured.gradients, self.clips)
            self.history.append(measured._replace(gradients=[]))
            terms = [change @ gradient for change, gradient in zip(changes, measured.gradients, strict=True)]
            terms += [penalty(change) for penalty, change in zip(penalties, changes, strict=False)]
            gradients = torch.autograd.grad(terms, positions)
            if penalties:
                check_gradient(gradients, self.clips)
            for rule, gradient in zip(rules, gradients, strict=True):
                rule.update(gradient, step)
        reached = zip(self.allowances, rules, strict=True)
        return [each.perturbed(each.change(rule.position)).cpu() for each, rule in reached]


def check_gradient(gradients: Sequence[Tensor], names: Sequence[object]) -> None:
    for size, name in zip(torch.stack([row.abs().sum() for row in gradients]).tolist(), names, strict=True):
        if not 0 < size < float("inf"):
            fault = "zero" if size == 0 else "not finite"
            raise GradientError(f"{name}: the loss gradient is {fault}, so a result would mean nothing")
