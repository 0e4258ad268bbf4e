"""PhonePuRe's second stage: phoneme-guided diffusion on the complex spectrogram."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from robust.defenses.networks.refiner import Refiner
from robust.defenses.phones import UNKNOWN, Phone
from robust.defenses.sampling import call_bytes, run_step, steps_that_fit
from robust.defenses.sde import Sampler
from robust.defenses.spectrogram import Spectrogram
from robust.noise import Noise

KEPT_SHARE = 0.6  # of free memory


def peak_of(audio: Tensor) -> Tensor:
    return audio.abs().amax(1, keepdim=True).clamp_min(1e-8)


class SpectrogramDiffusion(nn.Module):
    def __init__(self, network: Refiner, sampler: Sampler, spectrogram: Spectrogram, kept_steps: int) -> None:
        super().__init__()
        self.network, self.sampler, self.spectrogram = network, sampler, spectrogram
        self.kept_steps = kept_steps

    @property
    def bytes_per_sample(self) -> int:
        return call_bytes(self.network, self.network.activations_per_sample)

    def lay_out(self, phones: Sequence[Phone], samples: int) -> Tensor:
        return self.network.lay_out(phones, self.spectrogram.frames(samples), self.spectrogram.hop)

    def forward(self, audio: Tensor, phones: Tensor, noise: Noise) -> Tensor:
        """Refine stage 1's (batch, samples), given a phone index for each frame."""
        peak, padding = peak_of(audio), -phones.shape[1] % self.spectrogram.frame_multiple
        y = F.pad(self.spectrogram.encode(audio / peak), (0, 0, 0, padding))
        network = self.network.conditioned_on(y, F.pad(phones, (0, padding), value=UNKNOWN))
        kept = min(
            self.kept_steps, steps_that_fit(self.bytes_per_sample * audio.numel(), KEPT_SHARE, y.device)
        )
        state, calls = self.sampler.start(y, noise), self.sampler.calls
        for index in range(calls):
            state = run_step(self.sampler.step, network, state, y, index, noise, keep=index >= calls - kept)
        return self.spectrogram.decode(state, audio.shape[1]) * peak
