"""Tortoise, from coqui-tts, at the settings of the original's `fast` preset."""

import math
from pathlib import Path

import numpy as np
import soundfile
import torch
from torch import Tensor
from torchaudio.functional import resample
from TTS.tts.configs.tortoise_config import TortoiseConfig
from TTS.tts.models.tortoise import Tortoise, format_conditioning
from TTS.utils.manage import ModelManager

MODEL = "tts_models/en/multi-dataset/tortoise-v2"
FILES = ("autoregressive.pth", "diffusion_decoder.pth", "clvp2.pth", "vocoder.pth", "mel_norms.pth")
# coqui-tts changed the presets, the temperature, the sampler and the resampling. These undo that.
ORIGINAL_FAST = {"preset": "fast_old", "temperature": 0.8, "sampler": "p", "original_tortoise": True}
BATCH = 16  # fixed, since the draws depend on it
RATE = 22050
WINDOW = 6 * RATE


def find(folder: Path, name: str) -> Path:
    for path in folder.rglob(name):
        return path
    raise FileNotFoundError(f"no {name} under {folder}")


class Adapter:
    def __init__(self, folder: Path | None, device: str) -> None:
        folder = folder or ModelManager().download_model(MODEL)[0]
        self.weights = [find(folder, name) for name in FILES]
        config = TortoiseConfig()
        if (folder / "config.json").exists():
            config.load_json(folder / "config.json")
        config.model_args.autoregressive_batch_size = BATCH
        self.model = Tortoise(config)
        self.model.load_checkpoint(config, folder, eval=True)
        self.model.to(device)

    def clone(self, reference: Path, content: Path, text: str, out: Path) -> None:
        # Given no seed, it would seed itself from the clock.
        result = self.model.synthesize(
            text, speaker_wav=reference, use_deterministic_seed=torch.initial_seed(), **ORIGINAL_FAST
        )
        rate = self.model.config.audio.output_sample_rate
        soundfile.write(out, result["wav"].flatten().numpy(), rate, subtype="FLOAT")

    def embed(self, audio: Tensor) -> Tensor:
        """The autoregressive model's latent. A clone hears a random window, so average over the clip."""
        clip = resample(audio, 16000, RATE).clamp(-1, 1)[None]
        starts = np.linspace(0, max(0, clip.shape[1] - WINDOW), math.ceil(clip.shape[1] / WINDOW)).astype(int)
        mels = [
            format_conditioning(
                clip[:, start : start + WINDOW], device=audio.device, mel_norm_file=self.model.mel_norm_path
            )
            for start in starts
        ]
        return self.model.autoregressive.get_conditioning(torch.stack(mels, dim=1))[0]
