"""The default of `protect`: a change to the voice's own spectrum that holds when the impostor moves last."""

from dataclasses import dataclass, replace
from math import prod
from random import Random

import torch
import torch.nn.functional as F
from torch import Tensor

from robust.attacks.budget import Allowance, Budget, rms
from robust.attacks.descent import Momentum, Parameters
from robust.attacks.masking import without_offset
from robust.attacks.method import Loss, Method
from robust.encoders.encoder import GE2E_THRESHOLD, Encoder
from robust.encoders.zoo import ZOO
from robust.noise import Noise, generator_for
from robust.spectra import istft, stft

WINDOW, HOP = 512, 256
GRIDS = ((1, 257), (2, 64), (6, 24), (None, 48))  # frames to a knot, and knots over frequency
RANGE, GAIN_LIMITS, ADDED = 3.0, (-4, 3), 0.5  # gains are in nepers, and what is added in budgets
STRANGER = 0.6  # on GE2E's scale, a near stranger
SEGMENT_STRANGER, SEGMENT_SNR = 0.45, 12.0
QUIET_SHARE, QUIET_LEVELS = 0.6, (0.016, 0.0224)
LEAST_KEPT, MOST_SPEED, COLOUR, MOST_NOISE = 0.5, 0.08, 0.5, 0.02


def grid_shapes(samples: int) -> list[tuple[int, int]]:
    return [(samples // HOP // frames + 1 if frames else 1, knots) for frames, knots in GRIDS]


def sizes(samples: int) -> list[int]:
    return [*map(prod, grid_shapes(samples)), samples]


def reshaped_voice(parameters: Tensor, allowance: Allowance) -> Tensor:
    """Gains on the clip's spectrogram, at four resolutions, and a waveform for where the clip is silent.

    A purifier keeps what sounds like speech, and a listener minds it less than noise.
    """
    samples, window = len(allowance.clean), torch.hann_window(WINDOW, device=parameters.device).sqrt()
    spectrum = stft(without_offset(allowance.clean)[None], window, HOP)
    *grids, added = (RANGE * parameters).split(sizes(samples))
    gains = torch.cat(
        [
            F.interpolate(grid.view(1, 1, *shape), spectrum.shape[2:], mode="bilinear")
            for grid, shape in zip(grids, grid_shapes(samples), strict=True)
        ]
    ).sum(0)
    filtered = istft(spectrum * gains.clamp(*GAIN_LIMITS).expm1(), window, HOP, samples)[0]
    return filtered + ADDED * allowance.size * added


class Adam:
    """Moves every gain at about the same pace, however faint its part of the spectrum."""

    FIRST_RATE, LAST_RATE, MOMENTUM, MEMORY = 0.2 / RANGE, 0.05 / RANGE, 0.65, 0.95

    def __init__(self, start: Tensor, allowance: Allowance, steps: int) -> None:
        self.allowance, self.position = allowance, 0.02 / RANGE * start
        self.mean, self.square = torch.zeros_like(start), torch.zeros_like(start)
        self.rates = torch.linspace(self.FIRST_RATE, self.LAST_RATE, steps).tolist()

    def update(self, gradient: Tensor, step: int) -> None:
        self.mean.lerp_(gradient, 1 - self.MOMENTUM)
        self.square.lerp_(gradient.square(), 1 - self.MEMORY)
        spread = (self.square / (1 - self.MEMORY ** (step + 1))).sqrt() + 1e-20
        move = self.rates[step] / (1 - self.MOMENTUM ** (step + 1)) * self.mean / spread
        self.position = self.allowance.project(self.position - move)


@dataclass(frozen=True)
class StrangerLoss:
    """`stranger` is a cosine of the encoder's, and `slope` moves a distance from it to GE2E's scale."""

    aim: str = "purified"
    stranger: float = STRANGER
    slope: float = 1

    def __call__(self, embeddings: Tensor, owner: Tensor, decoy: Tensor | None) -> Tensor:
        excess = self.slope * (F.cosine_similarity(embeddings, owner) - self.stranger)
        pull = 0 if decoy is None else -self.slope * F.cosine_similarity(embeddings, decoy)
        if self.aim == "held":  # beyond a stranger, the opposite of the embedding points at the owner
            return 4 * excess.square() + pull
        if self.aim == "zoo":  # only going far beyond carries over to other encoders
            return 0.145 * (2.7 * excess).exp() + pull / 3
        return 0.123 * (6 * excess).exp() + pull


def varied(audio: Tensor, seed: int) -> Tensor:
    """A random excerpt at another speed, in another colour and under faint noise."""
    random, generator = Random(seed), generator_for(seed, device=audio.device)
    # Whole hops keep the transforms quick.
    hops = round(len(audio) // HOP * random.uniform(LEAST_KEPT, 1))
    start = random.randint(0, len(audio) - hops * HOP)
    spectrum = torch.fft.rfft(audio[start : start + hops * HOP])
    knots = torch.randn(1, 1, 8, generator=generator, device=audio.device)
    colour = (COLOUR * F.interpolate(knots, len(spectrum), mode="linear")[0, 0]).exp()
    audio = torch.fft.irfft(spectrum * colour, HOP * round(hops * (1 + MOST_SPEED * random.uniform(-1, 1))))
    noise = torch.randn(len(audio), generator=generator, device=audio.device)
    return audio + random.uniform(0, MOST_NOISE) * rms(audio.detach()) * noise


@dataclass(frozen=True)
class Disguise(Method):
    held: float = STRANGER
    """The cosine to the owner at which unpurified audio is held. Purified audio's loss moves with it."""

    def for_segments(self) -> Method:
        """Each leaves the owner in its own direction, so together they come nearer than any one is."""
        return replace(self, held=SEGMENT_STRANGER, searched_snrs=(SEGMENT_SNR,))

    def under(self, budget: Budget) -> Method:
        """Gains would leave most of an eps unspent."""
        return replace(self, parameters=None, rule=Momentum) if budget.kind == "eps" else self

    def volumes(self, audio: Tensor, noise: Noise) -> Tensor:
        """Most draws are turned down, so that the purifier's noise drowns all that an impostor can drown."""
        low, high = QUIET_LEVELS
        level = audio.detach().std() + 1e-9
        return torch.stack(
            [
                (low * (high / low) ** (share / QUIET_SHARE) / level).clamp_max(1)
                if share < QUIET_SHARE
                else torch.ones_like(level)
                for share in noise.shares("volume")
            ]
        )

    def before_encoder(self, encoder: Encoder, audio: Tensor, seed: int) -> Tensor:
        return varied(audio, seed) if encoder.name in ZOO else audio

    def loss_on(self, encoder: Encoder, step: int, draw: int | None) -> Loss | None:
        margin = encoder.level(GE2E_THRESHOLD) - encoder.level(STRANGER)
        slope = (GE2E_THRESHOLD - STRANGER) / max(margin, 0.01)
        if encoder.name not in ZOO:
            return StrangerLoss("held" if draw is None else "purified", encoder.level(self.held), slope)
        has_turn = draw is None or ZOO[(step + draw) % len(ZOO)] == encoder.name
        return StrangerLoss("zoo", encoder.level(STRANGER), slope) if has_turn else None


DISGUISE = Disguise(
    StrangerLoss(),
    Adam,
    steps=54,
    budget=Budget("snr", 15),
    unpurified_weight=1,
    encoders=("ge2e", *ZOO),
    encoder_weights={"openvoice": 3},  # with less, PhonePuRe alone gives it the voice back
    parameters=Parameters(lambda samples: (sum(sizes(samples)),), reshaped_voice),
    name="disguise",
)
