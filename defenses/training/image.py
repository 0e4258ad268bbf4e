"""Training the `compact` network of WavePurifier or DualPure on a corpus."""

from pathlib import Path

import torch
from torch import Tensor

from robust.augment import excerpt, recolour
from robust.defenses.image_diffusion import ImagePurifier
from robust.fitting import fit, mixed_precision
from robust.learners import Quick
from robust.spool import Spool
from robust.weights import save_weights

STEPS, BATCH, SAMPLES = 2000, 12, 16384


def train_image_purifier(
    kind: type[ImagePurifier],
    clips: Spool,
    out: Path,
    steps: int | None,
    seed: int,
    device: torch.device,
) -> None:
    torch.manual_seed(seed)
    purifier = kind(kind.NETWORK).to(device)

    def batch_loss() -> Tensor:
        speech = torch.stack([excerpt(clip.audio, SAMPLES)[0] for clip in clips.pick(BATCH)])
        image = purifier.image(recolour(speech).to(device))
        level = torch.tensor(purifier.levels)[1 + torch.randint(kind.TRAINED_STEPS, (BATCH,))].to(device)
        noise = torch.randn(image.shape).to(device)
        with mixed_precision(device):
            return (purifier.network(image + level[:, None, None] * noise, level) - noise).square().mean()

    fit(Quick(purifier, 4e-3), batch_loss, steps or STEPS, seed, out / "checkpoints" / f"{kind.NAME}.pt")
    save_weights(out / f"{kind.NAME}.safetensors", purifier, kind.NETWORK)
