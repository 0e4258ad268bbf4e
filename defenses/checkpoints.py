"""Building PhonePuRe's stages from the settings in a weights folder."""

from pathlib import Path
from typing import Any

from robust.defenses.networks.compact import CompactDenoiser, CompactRefiner
from robust.defenses.sde import AncestralSampler
from robust.defenses.spectrogram import Spectrogram
from robust.defenses.stage1 import WaveformDiffusion
from robust.defenses.stage2 import SpectrogramDiffusion
from robust.errors import InputError

COMPACT = Path(__file__).parent / "weights" / "compact"


def stage_files(folder: Path) -> tuple[Path, Path]:
    return folder / "stage1.safetensors", folder / "stage2.safetensors"


def weights_folder(weights: str | Path) -> Path:
    folder = COMPACT if weights == "compact" else Path(weights)
    if not folder.is_dir():
        raise InputError(f"weights {weights}: expected compact, or a folder made by `robust-voice train`")
    return folder


def build_stage1(settings: dict[str, Any]) -> WaveformDiffusion:
    return WaveformDiffusion(CompactDenoiser(**settings["network"]), settings["steps"])


def build_stage2(settings: dict[str, Any]) -> SpectrogramDiffusion:
    sampler = AncestralSampler(**settings["sampler"])
    return SpectrogramDiffusion(CompactRefiner(**settings["network"]), sampler, Spectrogram())
