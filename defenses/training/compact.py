"""Training the `compact` PhonePuRe on a corpus."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from robust.audio import RATE
from robust.augment import excerpt, recolour, uniform
from robust.corpus import Clip
from robust.defenses.checkpoints import build_stage1, build_stage2, stage_files
from robust.defenses.phones import Phone, phones_at
from robust.defenses.sde import AncestralSampler
from robust.defenses.stage1 import WaveformDiffusion
from robust.defenses.stage2 import SpectrogramDiffusion
from robust.defenses.training.losses import denoising_loss, purification_loss
from robust.fitting import fit
from robust.learners import Quick
from robust.spool import Spool
from robust.weights import save_weights

STAGE1: dict[str, Any] = {
    "network": {"channels": 16, "local_blocks": 2, "width": 128, "dilations": [1, 2, 4, 8], "levels": 8},
    "steps": 3,
}
STAGE2: dict[str, Any] = {
    "network": {"channels": 32, "local_blocks": 2, "width": 288, "dilations": [1, 2, 4, 8, 1, 2]},
    "sampler": {"steps": 4, "end_time": 0.5},
}
TRAINING_SAMPLER = AncestralSampler(steps=3, end_time=0.3)
STAGE1_STEPS, JOINT_STEPS = 3000, 9000
BATCH = 12
SAMPLES = 32768
UNGUIDED_SHARE = 0.05
STEP_CHANCES = torch.tensor([0.03, 0.04, 0.83, 0.03, 0.03, 0.02, 0.01, 0.01])  # of 1 to 8 steps in stage 1

Stages = tuple[WaveformDiffusion, SpectrogramDiffusion]


def pretrained(clips: Spool, out: Path, steps: int | None, seed: int, device: torch.device) -> Stages:
    """Stage 1 as a plain DDPM, and an untrained stage 2."""
    torch.manual_seed(seed)
    stage1, stage2 = build_stage1(STAGE1).to(device), build_stage2(STAGE2)

    def batch_loss() -> Tensor:
        speech = torch.stack([excerpt(clip.audio, SAMPLES)[0] for clip in clips.pick(BATCH)])
        # Mostly the few steps that purification uses.
        n = (torch.rand(BATCH) ** 2 * stage1.network.levels).long()
        return denoising_loss(stage1.network, recolour(speech), n)

    fit(Quick(stage1, 4e-3), batch_loss, steps or STAGE1_STEPS, seed, out / "checkpoints" / "stage1.pt")
    return stage1, stage2


def train_together(
    stages: Stages,
    clips: Spool,
    alignments: dict[str, list[Phone]],
    out: Path,
    steps: int | None,
    seed: int,
    device: torch.device,
) -> None:
    (stage1, stage2), both = stages, nn.ModuleList(stages).requires_grad_().to(device)
    frames, stage2.sampler = stage2.spectrogram.frames(SAMPLES), TRAINING_SAMPLER

    def example(clip: Clip) -> tuple[Tensor, Tensor]:
        speech, (start, end) = excerpt(clip.audio, SAMPLES)
        # Alignments of protected audio are a few frames out.
        seconds = torch.linspace(start, end, frames) % len(clip.audio) / RATE + uniform(-0.02, 0.02)
        return speech, phones_at(alignments[clip.name] if torch.rand(()) > UNGUIDED_SHARE else [], seconds)

    def batch_loss() -> Tensor:
        speech, phones = zip(*map(example, clips.pick(BATCH)), strict=True)
        first = WaveformDiffusion(
            stage1.network, 1 + int(STEP_CHANCES.multinomial(1)), kept_steps=len(STEP_CHANCES)
        )
        return purification_loss(first, stage2, recolour(torch.stack(speech)), torch.stack(phones))

    fit(Quick(both, 1e-3), batch_loss, steps or JOINT_STEPS, seed, out / "checkpoints" / "both.pt")
    for file, stage, settings in zip(stage_files(out), stages, (STAGE1, STAGE2), strict=True):
        save_weights(file, stage, settings)
