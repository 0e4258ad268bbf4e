"""Adding a 16 kHz perturbation to a recording's own channels, within the budget as saved."""

from collections.abc import Iterable

import torch.nn.functional as F
from torch import Tensor

from robust.attacks.budget import ROUNDING, Budget, allowed_range
from robust.audio import RATE, resampled
from robust.recordings import Recording, Track

BLOCK = 1 << 20
UPSAMPLING_ROUNDS = 8


def upsampled(change: Tensor, rate: int, frames: int, limit: float | None) -> Tensor:
    """Resampling overshoots a limit on samples. What clipping loses is put back, which adds hiss."""

    def fitted(signal: Tensor, length: int) -> Tensor:
        return F.pad(signal, (0, length - len(signal)))

    result = fitted(resampled(change, RATE, rate), frames)
    if limit and rate > RATE:
        for _ in range(UPSAMPLING_ROUNDS):
            lost = change - fitted(resampled(result.clamp_(-limit, limit), rate, RATE), len(change))
            result += fitted(resampled(lost, RATE, rate), frames)
    return result


def add(change: Tensor, track: Track, recording: Recording, budget: Budget | None) -> float:
    """Change the track's channels in place. Returns the energy added."""
    channels, gains = recording.channels, track.gains
    eps = budget.amount if budget and budget.kind == "eps" else None
    change = upsampled(change, recording.rate, len(channels), eps and eps / float(gains.abs().max()))
    if budget and budget.kind == "snr":
        signal = energy(block[:, gains != 0] for block in channels.split(BLOCK))
        room = (
            signal * 10 ** (-budget.amount / 10) / (energy(change.split(BLOCK)) * float(gains.square().sum()))
        )
        change *= min(1, ROUNDING * room**0.5)
    peak, added = max(1, *(abs(float(end)) for end in channels.aminmax())), 0.0
    for block, part in zip(channels.split(BLOCK), change.split(BLOCK), strict=True):
        protected = (block + part[:, None] * gains).clamp(*allowed_range(block, eps or 2 * peak, peak))
        added += energy([protected - block])
        block.copy_(protected)
    return added


def energy(blocks: Iterable[Tensor]) -> float:
    return sum(float(block.double().square().sum()) for block in blocks)


def energy_of(recording: Recording) -> float:
    return energy(recording.channels.split(BLOCK))
