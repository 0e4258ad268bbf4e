"""A loss on how a clip sounds on average, through fixed random features. It knows nothing of speakers."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from robust.fitting import mixed_precision
from robust.noise import generator_for

FEATURES, FRAMES = 1024, 5


@cache
def random_features(bands: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Filters of mixed smoothness, each on a stretch of the bands, and their biases."""
    generator = generator_for("texture")
    rough, (smoothness, centre, width) = (
        torch.randn(FEATURES, bands, FRAMES, generator=generator),
        torch.rand(3, FEATURES, 1, 1, generator=generator),
    )
    filters = 0.5 * rough + 3 * smoothness * F.avg_pool2d(rough, 3, 1, 1)
    filters = filters * (-((torch.arange(bands)[:, None] - bands * centre) / (2 * 16**width)).square()).exp()
    return (filters / filters.norm(dim=(1, 2), keepdim=True)).to(device), torch.randn(
        FEATURES, generator=generator
    ).to(device)


def texture_error(heard: Tensor, wanted: Tensor) -> Tensor:
    """Of compressed mel spectra. Regression to the mean errs the same way in every frame, which this sees."""
    scale = 1.5 * wanted.square().mean((0, 1)).rsqrt()

    def average(mel: Tensor) -> Tensor:
        with mixed_precision(mel.device):
            features = F.conv1d((scale * mel).mT, *random_features(mel.shape[2], mel.device)).tanh()
        return features.mean(2, dtype=torch.float32)

    return (average(heard) - average(wanted)).square().mean(1).sqrt().mean()
