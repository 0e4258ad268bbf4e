"""PhonePuRe's second stage: phoneme-guided diffusion on the complex spectrogram."""

from torch import Tensor, nn

from robust.defenses.networks.compact import CompactRefiner
from robust.defenses.sampling import run_steps
from robust.defenses.sde import AncestralSampler
from robust.defenses.spectrogram import Spectrogram
from robust.noise import Noise


def peak_of(audio: Tensor) -> Tensor:
    return audio.abs().amax(1, keepdim=True).clamp_min(1e-8)


class SpectrogramDiffusion(nn.Module):
    def __init__(
        self,
        network: CompactRefiner,
        sampler: AncestralSampler,
        spectrogram: Spectrogram,
        kept_steps: int = 3,
    ) -> None:
        super().__init__()
        self.network, self.sampler, self.spectrogram = network, sampler, spectrogram
        self.kept_steps = kept_steps

    def forward(self, audio: Tensor, phones: Tensor, noise: Noise) -> Tensor:
        """Refine stage 1's (batch, samples), given a phone index for each frame."""
        peak = peak_of(audio)
        y = self.spectrogram.encode(audio / peak)
        network = self.network.conditioned_on(y, phones)
        refined = run_steps(
            lambda state, index: self.sampler.step(network, state, index, noise),
            self.sampler.start(y, noise),
            self.sampler.steps,
            self.kept_steps,
        )
        return self.spectrogram.decode(refined, audio.shape[1]) * peak
