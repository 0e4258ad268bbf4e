"""The paper's stage-2 training data: each clip, and what stage 1 makes of it under background noise."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from robust.audio import read_audio
from robust.defenses.stage1 import WaveformDiffusion
from robust.defenses.stage2 import peak_of
from robust.errors import InputError
from robust.files import replacing
from robust.layouts import audio_files
from robust.noise import Noise, generator_for, seed_for
from robust.progress import progress_bar
from robust.spool import Spool

SNRS = (0, 5, 10, 15, float("inf"))
STAGE1_STEPS = 5
MAX_NOISE_SECONDS = 3600


def load_noises(folder: Path) -> list[Tensor]:
    """Background recordings. Of DEMAND's sixteen channels, the paper uses the first."""
    files = audio_files(folder) if folder.is_dir() else []
    if not files:
        raise InputError(f"--noise {folder}: expected a folder of background recordings, such as DEMAND")
    return [
        read_audio(path, MAX_NOISE_SECONDS)
        for path in [path for path in files if path.stem == "ch01"] or files
    ]


def mixed(speech: Tensor, noises: Sequence[Tensor], generator: torch.Generator) -> Tensor:
    """(2, samples): the speech alone and under a random scene, scaled together to stay within [-1, 1]."""

    def pick(count: int) -> int:
        return int(torch.randint(count, (), generator=generator))

    scene = noises[pick(len(noises))]
    noise = scene[(pick(len(scene)) + torch.arange(len(speech))) % len(scene)]
    gain = speech.norm() / noise.norm().clamp_min(1e-8) * 10 ** (-SNRS[pick(len(SNRS))] / 20)
    pair = torch.stack([speech, speech + gain * noise])
    return pair / pair.abs().max().clamp_min(1)


@torch.no_grad()
def purified_pairs(
    clips: Spool, noises: Sequence[Tensor], stage1: WaveformDiffusion, folder: Path, seed: int
) -> list[Path]:
    """A file for each clip with its clean and purified speech, divided by the latter's peak."""
    stage1 = WaveformDiffusion(stage1.network, STAGE1_STEPS, stage1.chunk)
    paths = [folder / f"{index}.pt" for index in range(len(clips))]
    with progress_bar("Purifying the corpus", len(clips)) as advance:
        for clip, path in zip(clips, paths, strict=True):
            if not path.exists():
                clean, noisy = mixed(clip.audio, noises, generator_for("mix", seed, clip.name))
                noisy, noise = (
                    noisy.to(next(stage1.parameters()).device),
                    Noise([seed_for("pair", seed, clip.name)]),
                )
                purified = stage1.draws(noisy, stage1.guide(clip), noise).cpu()
                with replacing(path) as scratch:
                    torch.save(torch.cat([clean[None], purified]) / peak_of(purified), scratch)
            advance(1)
    return paths
