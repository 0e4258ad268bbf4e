"""The protection methods: each is a loss and an update rule for the one descent loop."""

from dataclasses import dataclass

from robust.attacks.losses import Loss, attackvc_loss, cosine_loss
from robust.attacks.rules import Rule, SignedMomentum, TanhAdam


@dataclass(frozen=True)
class Method:
    loss: Loss
    rule: type[Rule]
    steps: int
    targeted: bool
    unpurified_weight: float
    """When adapting, the weight of the loss on unpurified audio, beside 1 for purified."""


METHODS = {
    "adaptive": Method(cosine_loss, SignedMomentum, steps=40, targeted=False, unpurified_weight=0.25),
    "attackvc": Method(attackvc_loss, TanhAdam, steps=150, targeted=True, unpurified_weight=0),
}
