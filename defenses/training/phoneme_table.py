"""The paper's table of each phone's typical spectrum."""

from collections import Counter, defaultdict

import torch
from torch import Tensor

from robust.defenses.phones import Phone, frame_durations, plain_label
from robust.defenses.spectrogram import BINS, Spectrogram
from robust.defenses.stage2 import peak_of
from robust.spectra import power
from robust.spool import Spool


def phoneme_table(
    clips: Spool, alignments: dict[str, list[Phone]], spectrogram: Spectrogram
) -> tuple[list[str], Tensor]:
    """Labels, and for each the mean over its occurrences of their median magnitudes, to one decimal."""
    totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros(BINS, dtype=torch.float64))
    counts: Counter[str] = Counter()
    for clip in clips:
        audio, phones, start = clip.audio[None], alignments[clip.name], 0
        magnitudes = power(spectrogram.encode(0.99 * audio / peak_of(audio)))[0].sqrt()
        for phone, frames in zip(phones, frame_durations(phones, spectrogram.hop), strict=True):
            label, occurrence = plain_label(phone.label), magnitudes[start : start + frames]
            totals[label] += occurrence.quantile(0.5, 0).round(decimals=1) if len(occurrence) else 0
            counts[label] += len(occurrence) > 0
            start += frames
    labels = sorted(totals)
    return labels, torch.stack([totals[label] / max(1, counts[label]) for label in labels]).round(
        decimals=1
    ).float()
