"""Losses on (rows, size) embeddings, one value for each row. Lower is better protected."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

Loss = Callable[[Tensor, Tensor, Tensor | None], Tensor]
SHARPNESS = 6.0


def cosine_loss(embeddings: Tensor, owner: Tensor, decoy: Tensor | None) -> Tensor:
    """Convex in the similarity, so that the views which still sound like the owner count most."""
    score = F.cosine_similarity(embeddings, owner)
    if decoy is not None:
        score = (score + 1 - F.cosine_similarity(embeddings, decoy)) / 2
    return (SHARPNESS * (score - 1)).exp()


def attackvc_loss(embeddings: Tensor, owner: Tensor, decoy: Tensor | None) -> Tensor:
    from_owner = (embeddings - owner).square().mean(1)
    return -from_owner if decoy is None else (embeddings - decoy).square().mean(1) - 0.1 * from_owner
