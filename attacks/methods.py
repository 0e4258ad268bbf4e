"""The protection methods, by name."""

from functools import partial

from robust.attacks.antifake import ANTIFAKE
from robust.attacks.losses import attackvc_loss, cosine_loss
from robust.attacks.method import Method
from robust.attacks.rules import Momentum, TanhAdam
from robust.attacks.voiceguard import VOICEGUARD
from robust.plugins import choose, plain

METHODS = {
    "adaptive": Method(
        cosine_loss,
        Momentum,
        unpurified_weight=0.25,
        early_weight=0.4,
        searched_snrs=(20.0, 17.0, 14.0, 11.0),
    ),
    "attackvc": Method(attackvc_loss, TanhAdam, steps=150, targeted=True),
    "antifake": ANTIFAKE,
    "voiceguard": VOICEGUARD,
}


def find_method(spec: str) -> Method:
    return choose(
        "method", spec, {name: plain(name, partial(METHODS.__getitem__, name)) for name in METHODS}, Method
    )
