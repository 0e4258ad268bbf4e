"""PhonePuRe (Fan et al., ICML 2025): purification, then phoneme-guided refinement."""

import logging
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from robust.corpus import Clip
from robust.defenses.aligners.aligner import Aligner
from robust.defenses.networks.refiner import ScoreRefiner
from robust.defenses.phones import UnknownPhoneError
from robust.defenses.purifier import Purifier
from robust.defenses.stage1 import WaveformDiffusion
from robust.defenses.stage2 import SpectrogramDiffusion
from robust.defenses.weight_sources import load_stages
from robust.noise import Noise

log = logging.getLogger(__name__)


class PhonePuRe(Purifier):
    def __init__(self, stage1: WaveformDiffusion, stage2: SpectrogramDiffusion, aligner: Aligner) -> None:
        super().__init__()
        self.stage1, self.stage2, self.aligner = stage1, stage2, aligner

    @classmethod
    def load(
        cls, weights: str | Path = "compact", aligner: str | None = None, **mfa_options: str
    ) -> "PhonePuRe":
        """The default aligner is mfa for networks of the paper's kind, and pocketsphinx for compact ones."""
        from robust.defenses.aligners.choice import choose_aligner

        stage1, stage2 = load_stages(weights)
        default = "mfa" if isinstance(stage2.network, ScoreRefiner) else "pocketsphinx"
        return cls(stage1, stage2, choose_aligner(aligner or default, **mfa_options))

    @property
    def bytes_per_sample(self) -> int:
        return self.stage2.bytes_per_sample

    def guides(self, clips: Sequence[Clip]) -> list[Tensor]:
        return [guidance for guidance, _ in self.guides_and_problems(clips)]

    def guides_and_problems(self, clips: Sequence[Clip]) -> list[tuple[Tensor, str | None]]:
        """For each clip the phone at each frame, and why it has none if so."""
        network, spectrogram, found = self.stage2.network, self.stage2.spectrogram, []
        for clip, (phones, problem) in zip(clips, self.aligner.align(clips), strict=True):
            frames = spectrogram.frames(len(clip.audio))
            try:
                guidance = network.lay_out(phones, frames, spectrogram.hop)
            except UnknownPhoneError as error:
                guidance, problem = network.lay_out([], frames, spectrogram.hop), str(error)
            if problem:
                log.warning("%s: purified without phones: %s", clip, problem)
            found.append((guidance, problem))
        return found

    def forward(self, audio: Tensor, guidance: Tensor, noise: Noise) -> Tensor:
        return self.stage2(self.stage1(audio, guidance, noise), guidance, noise)
