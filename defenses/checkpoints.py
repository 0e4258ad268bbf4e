"""Building PhonePuRe's stages from settings stored with their weights."""

from pathlib import Path
from typing import Any

from robust.defenses.networks.compact import CompactDenoiser, CompactRefiner
from robust.defenses.networks.diffwave import CHUNK, DiffWave
from robust.defenses.networks.refiner import ScoreRefiner
from robust.defenses.sde import SDE, AncestralSampler, PredictorCorrector
from robust.defenses.spectrogram import Spectrogram
from robust.defenses.stage1 import WaveformDiffusion
from robust.defenses.stage2 import SpectrogramDiffusion

COMPACT = Path(__file__).parent / "weights" / "compact"
COMPACT_KEPT_STEPS = 4  # its default sampler whole, and no more memory for a longer one
PAPER_STAGE1: dict[str, Any] = {"size": "paper", "network": {}, "steps": 3}
PAPER_STAGE2: dict[str, Any] = {
    "size": "paper",
    "sampler": {"steps": 30, "end_time": 0.03},
    "sde": {},
    "spectrogram": {"size": 510, "hop": 128, "window_power": 1.0, "scale": 0.33, "frame_multiple": 64},
}


def stage_files(folder: Path) -> tuple[Path, Path]:
    return folder / "stage1.safetensors", folder / "stage2.safetensors"


def build_stage1(settings: dict[str, Any]) -> WaveformDiffusion:
    if settings.get("size") == "paper":
        return WaveformDiffusion(DiffWave(**settings["network"]), settings["steps"], CHUNK)
    return WaveformDiffusion(CompactDenoiser(**settings["network"]), settings["steps"])


def build_stage2(settings: dict[str, Any]) -> SpectrogramDiffusion:
    if settings.get("size") == "paper":
        sampler = PredictorCorrector(**settings["sampler"], sde=SDE(**settings["sde"]))
        spectrogram = Spectrogram(**settings["spectrogram"])
        return SpectrogramDiffusion(ScoreRefiner(**settings["network"]), sampler, spectrogram, sampler.calls)
    network = CompactRefiner(**settings["network"])
    return SpectrogramDiffusion(
        network, AncestralSampler(**settings["sampler"]), Spectrogram(), COMPACT_KEPT_STEPS
    )
