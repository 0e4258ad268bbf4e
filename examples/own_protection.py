"""A protection of your own: robust-voice adaptive --method examples/own_protection.py:HINGE"""

import torch.nn.functional as F
from torch import Tensor

from robust.attacks.budget import Allowance
from robust.attacks.descent import Penalty
from robust.attacks.method import Method


def hinge(embeddings: Tensor, owner: Tensor, decoy: Tensor | None) -> Tensor:
    """One value for each row. Lower is better protected."""
    return F.softplus(F.cosine_similarity(embeddings, owner) - 0.5, beta=10)


def smoothness(allowance: Allowance) -> Penalty:
    return lambda change: 0.02 * (change.diff() / allowance.size).square().mean()


HINGE = Method(hinge, penalty=smoothness, steps=30, unpurified_weight=0.5)
