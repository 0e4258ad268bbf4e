"""DiffVC, from a checkout of huawei-noah/Speech-Backbones, as its `inference.ipynb` runs it."""

from __future__ import annotations  # its pins need an old Python

import json
import sys
from pathlib import Path

import librosa
import numpy as np
import torch
from scipy.io import wavfile
from torch import Tensor

RATE, FFT, HOP = 22050, 1024, 256
STEPS = 30
QUIET_FRAMES = 5
NOISE_FLOOR = 0.02
SIZES = (
    *("n_mels", "channels", "filters", "heads", "layers", "kernel", "dropout", "window_size"),
    *("enc_dim", "spk_dim", "use_ref_t", "dec_dim", "beta_min", "beta_max"),
)


def log_mel(path: Path) -> np.ndarray:
    """HiFi-GAN's: (80, frames), a frame for each whole hop."""
    samples = librosa.load(str(path), sr=RATE)[0]
    padded = np.pad(samples[: len(samples) // HOP * HOP], (FFT - HOP) // 2, mode="reflect")
    power = np.abs(librosa.stft(padded, n_fft=FFT, hop_length=HOP, center=False)) ** 2
    bands = librosa.filters.mel(sr=RATE, n_fft=FFT, n_mels=80, fmin=0, fmax=8000)
    return np.log(np.maximum(bands @ np.sqrt(power + 1e-9), 1e-5))


def subtract_noise(mel: np.ndarray) -> np.ndarray:
    """Spectral subtraction of what the quietest stretch holds, smoothed across bands."""
    power = np.exp(2 * mel)
    start = np.convolve(power.sum(0)[:-1], np.ones(QUIET_FRAMES), "valid").argmin()
    quiet = np.pad(power[:, start : start + QUIET_FRAMES].min(1), 1, mode="edge")
    noise = np.minimum(quiet[2:], np.median([quiet[:-2], quiet[1:-1], quiet[2:]], axis=0))[:, None]
    return np.log(np.maximum(power - noise, NOISE_FLOOR * noise)) / 2


class Adapter:
    def __init__(self, folder: Path, device: str) -> None:
        sys.path[:0] = [str(folder), str(folder / "hifi-gan"), str(folder / "speaker_encoder")]
        import params
        from encoder import inference as encoder
        from env import AttrDict
        from model import DiffVC
        from models import Generator

        names = ("vc/vc_libritts_wodyn.pt", "vocoder/config.json", "vocoder/generator")
        self.weights = [folder / "checkpts" / name for name in (*names, "spk_encoder/pretrained.pt")]
        converter, vocoder_config, vocoder, speaker_encoder = self.weights
        self.device, self.encoder = device, encoder
        self.converter = DiffVC(*(getattr(params, name) for name in SIZES)).to(device).eval()
        self.converter.load_state_dict(torch.load(converter, map_location="cpu"))
        self.vocoder = Generator(AttrDict(json.loads(vocoder_config.read_text()))).to(device).eval()
        self.vocoder.load_state_dict(torch.load(vocoder, map_location="cpu")["generator"])
        self.vocoder.remove_weight_norm()
        encoder.load_model(speaker_encoder, device=device)

    def batch(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).float()[None].to(self.device)

    def mel_and_length(self, path: Path) -> tuple[Tensor, Tensor]:
        mel = self.batch(log_mel(path))
        return mel, torch.tensor([mel.shape[2]], device=self.device)

    @torch.no_grad()
    def clone(self, reference: Path, content: Path, text: str, out: Path) -> None:
        embedding = self.batch(self.encoder.embed_utterance(self.encoder.preprocess_wav(str(reference))))
        inputs = (*self.mel_and_length(content), *self.mel_and_length(reference), embedding)
        _, mel = self.converter(*inputs, n_timesteps=STEPS, mode="ml")
        samples = self.vocoder(self.batch(subtract_noise(mel[0].cpu().numpy())))
        wavfile.write(out, RATE, samples.flatten().cpu().numpy())
