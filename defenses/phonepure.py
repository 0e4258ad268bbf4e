"""PhonePuRe (Fan et al., ICML 2025): purification, then phoneme-guided refinement."""

import logging
from pathlib import Path

import torch
from torch import Tensor

from robust.audio import RATE
from robust.corpus import Clip
from robust.defenses.checkpoints import build_stage1, build_stage2, stage_files, weights_folder
from robust.defenses.phones import phones_at
from robust.defenses.purifier import Purifier
from robust.defenses.stage1 import WaveformDiffusion
from robust.defenses.stage2 import SpectrogramDiffusion
from robust.noise import Noise
from robust.weights import load_weights

log = logging.getLogger(__name__)


class PhonePuRe(Purifier):
    def __init__(self, stage1: WaveformDiffusion, stage2: SpectrogramDiffusion) -> None:
        super().__init__()
        self.stage1, self.stage2 = stage1, stage2

    @classmethod
    def load(cls, weights: str | Path = "compact") -> "PhonePuRe":
        first, second = stage_files(weights_folder(weights))
        return cls(load_weights(first, build_stage1), load_weights(second, build_stage2))

    def guide(self, clip: Clip) -> Tensor:
        """The phone at each frame, by aligning the clip's words to its audio."""
        from robust.defenses.aligners.sphinx import align, with_words

        spectrogram = self.stage2.spectrogram
        seconds = torch.arange(spectrogram.frames(len(clip.audio))) * spectrogram.hop / RATE
        words = with_words(clip).text or ""
        alignment = align(clip.audio, words)
        if words and not alignment:
            log.warning("%s: its words cannot be aligned to its audio; purifying without phones", clip)
        return phones_at(alignment, seconds)

    def forward(self, audio: Tensor, guidance: Tensor, noise: Noise) -> Tensor:
        return self.stage2(self.stage1(audio, guidance, noise), guidance, noise)
