"""The choices that define a protection, checked once."""

from dataclasses import dataclass
from numbers import Integral

from robust.attacks.methods import METHODS
from robust.errors import InputError

GRADIENTS = ("none", "bpda", "exact")
MIN_EPS = 1e-6  # float32 audio cannot hold much less


def check_count(name: str, value: object) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} {value}: expected a whole number of 1 or more")


@dataclass(frozen=True)
class Settings:
    """`steps` and `targeted` follow the method unless they are given."""

    method: str = "adaptive"
    gradient: str = "exact"
    eot: int = 4
    eps: float = 0.01
    steps: int | None = None
    targeted: bool | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise InputError(f"method {self.method}: expected {' or '.join(METHODS)}")
        if self.gradient not in GRADIENTS:
            raise InputError(f"gradient {self.gradient}: expected {', '.join(GRADIENTS)}")
        if not MIN_EPS <= self.eps <= 1:
            raise InputError(f"eps {self.eps}: expected a budget from {MIN_EPS:g} to 1, such as 0.01")
        check_count("eot", self.eot)
        check_count("steps", self.step_count)

    @property
    def step_count(self) -> int:
        return METHODS[self.method].steps if self.steps is None else self.steps

    @property
    def needs_decoy(self) -> bool:
        return METHODS[self.method].targeted if self.targeted is None else self.targeted

    @property
    def draws(self) -> int:
        return 0 if self.gradient == "none" else self.eot
