"""Training the `compact` PhonePuRe on a corpus."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from robust.audio import RATE
from robust.augment import excerpt, pick_clips, recolour, uniform
from robust.corpus import Clip
from robust.defenses.checkpoints import build_stage1, build_stage2, stage_files
from robust.defenses.phones import Phone, phones_at
from robust.defenses.training.losses import denoising_loss, refinement_loss
from robust.fitting import fit
from robust.learners import Quick
from robust.weights import load_weights, save_weights

STAGE1: dict[str, Any] = {
    "network": {"channels": 16, "local_blocks": 2, "width": 128, "dilations": [1, 2, 4, 8], "levels": 8},
    "steps": 3,
}
STAGE2: dict[str, Any] = {
    "network": {"channels": 32, "local_blocks": 2, "width": 288, "dilations": [1, 2, 4, 8, 1, 2]},
    "sampler": {"steps": 3, "end_time": 0.3},
}
STAGE1_STEPS, STAGE2_STEPS = 3000, 6500
BATCH = 12
SAMPLES = 32768
UNGUIDED_SHARE = 0.05


def train_stage1(
    clips: Sequence[Clip], out: Path, steps: int | None, seed: int, device: torch.device
) -> None:
    torch.manual_seed(seed)
    stage = build_stage1(STAGE1).to(device)

    def batch_loss() -> Tensor:
        speech = torch.stack([excerpt(clip.audio, SAMPLES)[0] for clip in pick_clips(clips, BATCH)])
        speech = recolour(speech)
        # Mostly the few steps that purification uses.
        return denoising_loss(stage.network, speech, (torch.rand(BATCH) ** 2 * stage.network.levels).long())

    fit(Quick(stage, 4e-3), batch_loss, steps or STAGE1_STEPS, seed, out / "checkpoints" / "stage1.pt")
    save_weights(stage_files(out)[0], stage, STAGE1)


def train_stage2(
    clips: Sequence[Clip],
    alignments: dict[str, list[Phone]],
    out: Path,
    steps: int | None,
    seed: int,
    device: torch.device,
) -> None:
    first_file, second_file = stage_files(out)
    stage1 = load_weights(first_file, build_stage1).to(device)
    torch.manual_seed(seed)
    stage2 = build_stage2(STAGE2).to(device)
    frames = stage2.spectrogram.frames(SAMPLES)

    def example(clip: Clip) -> tuple[Tensor, Tensor]:
        speech, (start, end) = excerpt(clip.audio, SAMPLES)
        # Alignments of protected audio are a few frames out.
        seconds = torch.linspace(start, end, frames) % len(clip.audio) / RATE + uniform(-0.02, 0.02)
        return speech, phones_at(alignments[clip.name] if torch.rand(()) > UNGUIDED_SHARE else [], seconds)

    def batch_loss() -> Tensor:
        speech, phones = zip(*map(example, pick_clips(clips, BATCH)), strict=True)
        return refinement_loss(stage1, stage2, recolour(torch.stack(speech)), torch.stack(phones))

    fit(Quick(stage2, 2e-3), batch_loss, steps or STAGE2_STEPS, seed, out / "checkpoints" / "stage2.pt")
    save_weights(second_file, stage2, STAGE2)
