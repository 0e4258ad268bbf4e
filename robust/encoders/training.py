"""Training the stand-in encoder to tell a corpus's speakers apart."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robust.augment import excerpt, recolour, uniform
from robust.encoders.stand_in import WEIGHTS, StandIn
from robust.fitting import fit, mixed_precision
from robust.learners import Quick
from robust.spool import Spool
from robust.weights import save_weights

NETWORK: dict[str, Any] = {"channels": 32, "width": 192, "dilations": [1, 2, 3, 4], "size": 192}
STEPS, BATCH, SAMPLES = 2500, 48, 24576
SPEEDS = (0.86, 0.93, 1.0, 1.075, 1.16)  # each makes a new speaker of an old one
MARGIN, SCALE = 0.2, 30


def in_a_room(audio: Tensor) -> Tensor:
    """Random echo and noise, or a speaker with one recording would be known by their room."""
    rows, samples = audio.shape
    tail = torch.randn(rows, 2048) * (-torch.arange(2048) / uniform(50, 700, rows, 1)).exp()
    echo = F.normalize(tail) * uniform(-0.6, 0.6, rows, 1).clamp_min(0)
    tilt = (1 + torch.arange(samples // 2 + 1) / 100) ** -uniform(0, 1, rows, 1)
    noise = (
        F.normalize(tilt) * 10 ** uniform(-2.6, -0.7, rows, 1) * torch.randn(tilt.shape, dtype=torch.cfloat)
    )
    spectrum = torch.fft.rfft(audio) * (1 + torch.fft.rfft(echo, samples))
    return torch.fft.irfft(
        spectrum + noise * audio.norm(dim=1, keepdim=True) * math.sqrt(samples / 2), samples
    )


def train_encoder(clips: Spool, out: Path, steps: int | None, seed: int, device: torch.device) -> None:
    heard = Counter(clip.speaker for clip in clips.entries)
    speakers = {speaker: index for index, speaker in enumerate(heard)}
    chances = torch.tensor([heard[clip.speaker] ** -0.5 for clip in clips.entries])
    torch.manual_seed(seed)
    encoder, classes = StandIn(**NETWORK), nn.Embedding(len(speakers) * len(SPEEDS), NETWORK["size"])
    nn.init.normal_(classes.weight, std=0.05)

    def batch_loss() -> Tensor:
        picked = [clips[index] for index in torch.multinomial(chances, BATCH, replacement=True).tolist()]
        speeds = torch.randint(len(SPEEDS), (BATCH,))
        speech = [excerpt(clip.audio, SAMPLES, SPEEDS[i])[0] for clip, i in zip(picked, speeds, strict=True)]
        labels = (torch.tensor([speakers[clip.speaker] for clip in picked]) * len(SPEEDS) + speeds).to(device)
        with mixed_precision(device):
            embeddings = encoder.embed(in_a_room(recolour(torch.stack(speech))).to(device))
        cosines = F.normalize(embeddings) @ F.normalize(classes.weight).T
        return F.cross_entropy(SCALE * (cosines - MARGIN * F.one_hot(labels, len(classes.weight))), labels)

    learner = Quick(nn.ModuleList([encoder, classes]).to(device), 3e-3)
    fit(learner, batch_loss, steps or STEPS, seed, out / "checkpoints" / "encoder.pt")
    save_weights(out / WEIGHTS.name, encoder, NETWORK)
