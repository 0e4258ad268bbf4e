"""What each stage minimises on a batch of clean speech."""

import torch
from torch import Tensor

from robust.augment import uniform
from robust.defenses.networks.compact import SOFT_ZERO, CompactDenoiser
from robust.defenses.sde import AncestralSampler, Network
from robust.defenses.stage1 import WaveformDiffusion
from robust.defenses.stage2 import SpectrogramDiffusion, peak_of
from robust.defenses.training.corruption import corrupt
from robust.fitting import mixed_precision
from robust.noise import Noise
from robust.spectra import mel_power, power

EARLIEST_TIME = 0.2
OWN_STATE_SHARE = 0.7


def random_noise(rows: int) -> Noise:
    return Noise(torch.randint(2**62, (rows,)).tolist())


def denoising_loss(network: CompactDenoiser, speech: Tensor) -> Tensor:
    """DDPM's squared error on ε, mostly at the few steps that purification uses."""
    device = network.noise_levels.device
    n = (torch.rand(len(speech)) ** 2 * len(network.noise_levels)).long().to(device)
    level, noise = network.noise_levels[n, None], torch.randn_like(speech).to(device)
    with mixed_precision(device):
        predicted = network((1 - level**2).sqrt() * speech.to(device) + level * noise, n)
    return (predicted - noise).square().mean()


def noisy_state(
    sampler: AncestralSampler, predict: Network, clean: Tensor, y: Tensor
) -> tuple[Tensor, Tensor]:
    """For some rows x₀ plus noise, and for the rest what the sampler itself reaches at one of its steps.

    Trained on the first kind alone, a few-step sampler trusts its own errors and gets worse with each step.
    """
    rows, noise = len(clean), random_noise(len(clean))
    levels = [sampler.sde.noise_level(t) for t in uniform(EARLIEST_TIME, 1, rows).tolist()]
    level = clean.new_tensor(levels).view(-1, 1, 1, 1)
    state = clean + level * 0.5**0.5 * torch.randn_like(clean)
    stop = torch.randint(sampler.steps, (rows,)).masked_fill(torch.rand(rows) > OWN_STATE_SHARE, -1)
    own = sampler.start(y, noise)
    for index in range(sampler.steps):
        state[stop == index], level[stop == index] = own[stop == index], sampler.level(index)
        if (stop > index).any():
            own = sampler.step(predict, own, index, noise)
    return state, level


def refinement_loss(
    stage1: WaveformDiffusion, stage2: SpectrogramDiffusion, speech: Tensor, phones: Tensor
) -> Tensor:
    """Error of the predicted x₀: in magnitude, a little in phase, and in the mel spectrum of its sound."""
    device, (rows, samples) = next(stage2.parameters()).device, speech.shape
    with torch.no_grad(), mixed_precision(device):
        purified = stage1(corrupt(speech).to(device), phones, random_noise(rows))
    # A whole clip peaks higher than its excerpt.
    peak = peak_of(purified) * uniform(1, 1.7, rows, 1).to(device)
    speech = speech.to(device) / peak
    clean, y = stage2.spectrogram.encode(speech), stage2.spectrogram.encode(purified / peak)
    with mixed_precision(device):
        predict = stage2.network.conditioned_on(y, phones.to(device))
    # Its own autocast block: weights cast without gradients must not be reused below.
    with torch.no_grad(), mixed_precision(device):
        state, level = noisy_state(stage2.sampler, predict, clean, y)
    with mixed_precision(device):
        predicted = predict(state, level)
    magnitude_error = (power(predicted) + SOFT_ZERO).sqrt() - (power(clean) + SOFT_ZERO).sqrt()
    heard, wanted = (
        (mel_power(audio, 64) + 1e-6) ** 0.2
        for audio in (stage2.spectrogram.decode(predicted, samples), speech)
    )
    # Regression dulls a voice; its long-term spectrum is held to the original's.
    long_term_error = heard.square().mean(1).sqrt() - wanted.square().mean(1).sqrt()
    return (
        30 * magnitude_error.square().mean()
        + 10 * (predicted - clean).square().mean()
        + 10 * (heard - wanted).abs().mean()
        + 3 * long_term_error.abs().mean()
    )
