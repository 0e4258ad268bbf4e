"""Our own protection, which is made to be optimised through a purifier."""

import torch.nn.functional as F
from torch import Tensor

from robust.attacks.method import Method

SHARPNESS = 6.0


def cosine_loss(embeddings: Tensor, owner: Tensor, decoy: Tensor | None) -> Tensor:
    """Convex in the similarity, so that the draws which still sound like the owner count most."""
    score = F.cosine_similarity(embeddings, owner)
    if decoy is not None:
        score = (score + 1 - F.cosine_similarity(embeddings, decoy)) / 2
    return (SHARPNESS * (score - 1)).exp()


ADAPTIVE = Method(
    cosine_loss,
    unpurified_weight=0.25,
    early_weight=0.4,
    searched_snrs=(20.0, 17.0, 14.0, 11.0),
    enough_eot=6,
)
