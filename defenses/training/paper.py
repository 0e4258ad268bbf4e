"""Training PhonePuRe at `paper` size, with its authors' recipe."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from robust.audio import RATE
from robust.augment import uniform
from robust.defenses.checkpoints import PAPER_STAGE1, PAPER_STAGE2, build_stage1, build_stage2, stage_files
from robust.defenses.phones import Phone
from robust.defenses.spectrogram import Spectrogram
from robust.defenses.stage2 import SpectrogramDiffusion
from robust.defenses.training.losses import denoising_loss, score_matching_loss
from robust.defenses.training.pairs import purified_pairs
from robust.defenses.training.phoneme_table import phoneme_table
from robust.fitting import fit
from robust.learners import Averaged, Plain
from robust.noise import generator_for
from robust.spool import Spool
from robust.weights import load_weights, save_weights

STAGE1_STEPS, STAGE1_BATCH = 1_000_000, 2
STAGE2_NETWORK = {"width": 128}
STAGE2_BATCH, STAGE2_FRAMES, EPOCHS, PATIENCE = 8, 256, 1000, 50
VALIDATION_SHARE = 0.02


def crop(values: Tensor, start: int, size: int) -> Tensor:
    """Along the last axis. A negative start pads at the front."""
    return F.pad(values, (-start, start + size - values.shape[-1]))


def random_start(length: int, size: int) -> int:
    return int(torch.randint(length - size + 1, ())) if length >= size else (length - size) // 2


def train_stage1(clips: Spool, out: Path, steps: int | None, seed: int, device: torch.device) -> None:
    torch.manual_seed(seed)
    stage = build_stage1(PAPER_STAGE1).to(device)

    def batch_loss() -> Tensor:
        samples = int(uniform(0.75, 2.75) * RATE)
        chosen = [clips[index].audio for index in torch.randint(len(clips), (STAGE1_BATCH,))]
        speech = torch.stack([crop(audio, random_start(len(audio), samples), samples) for audio in chosen])
        return denoising_loss(stage.network, speech, torch.randint(stage.network.levels, (STAGE1_BATCH,)))

    learner = Plain(stage, [torch.optim.Adam(stage.parameters(), 2e-4)])
    fit(learner, batch_loss, steps or STAGE1_STEPS, seed, out / "checkpoints" / "stage1.pt")
    save_weights(stage_files(out)[0], stage, PAPER_STAGE1, torch.float32)


def train_stage2(
    clips: Spool,
    alignments: dict[str, list[Phone]],
    noises: Sequence[Tensor],
    out: Path,
    steps: int | None,
    seed: int,
    device: torch.device,
) -> None:
    first_file, second_file = stage_files(out)
    spectrogram = Spectrogram(**PAPER_STAGE2["spectrogram"])
    labels, table = phoneme_table(clips, alignments, spectrogram)
    settings = {**PAPER_STAGE2, "network": {**STAGE2_NETWORK, "labels": labels}}
    torch.manual_seed(seed)
    stage = build_stage2(settings).to(device)
    stage.network.get_buffer("table")[1:] = table
    stage1 = load_weights(first_file, build_stage1).to(device)
    pairs = purified_pairs(clips, noises, stage1, out / "checkpoints" / "pairs", seed)

    def example(index: int) -> tuple[Tensor, Tensor]:
        pair, hop = torch.load(pairs[index], weights_only=True), spectrogram.hop
        frames = spectrogram.frames(pair.shape[1])
        phones = stage.network.lay_out(alignments[clips[index].name], frames, hop)
        start = random_start(frames, STAGE2_FRAMES)
        return crop(pair, start * hop, (STAGE2_FRAMES - 1) * hop), crop(phones, start, STAGE2_FRAMES)

    def loss(model: SpectrogramDiffusion, indices: Tensor) -> Tensor:
        audio, phones = (
            torch.stack(part).to(device) for part in zip(*map(example, indices.tolist()), strict=True)
        )
        return score_matching_loss(model, audio[:, 0], audio[:, 1], phones)

    order = torch.randperm(len(clips), generator=generator_for("validation", seed))
    held_out, training = order.tensor_split([math.ceil(VALIDATION_SHARE * len(clips))])

    def validate(model: SpectrogramDiffusion) -> float:
        torch.manual_seed(seed)  # the same crops and noise every time
        return sum(float(loss(model, part)) * len(part) for part in held_out.split(STAGE2_BATCH)) / len(
            held_out
        )

    def batch_loss() -> Tensor:
        return loss(stage, training[torch.randint(len(training), (STAGE2_BATCH,))])

    epoch_steps = math.ceil(len(training) / STAGE2_BATCH)
    learner = Averaged(stage, 1e-4, validate, epoch_steps, PATIENCE)
    fit(learner, batch_loss, steps or EPOCHS * epoch_steps, seed, out / "checkpoints" / "stage2.pt")
    save_weights(second_file, learner.best, settings, torch.float32)
