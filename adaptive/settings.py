"""The choices that define a protection, checked once."""

from dataclasses import dataclass
from numbers import Integral

from robust.attacks.budget import KINDS, Budget
from robust.attacks.catalog import find_method
from robust.attacks.method import Method
from robust.errors import InputError, checked_seed
from robust.plugins import spec_of

GRADIENTS = ("none", "bpda", "adjoint", "surrogate", "exact")


def check_count(name: str, value: object) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} {value}: expected a whole number of 1 or more")


@dataclass(frozen=True)
class Settings:
    """`steps`, `targeted` and the budget (one of `eps`, `snr` and `masking`) default to the method's."""

    method: str | Method = "adaptive"
    gradient: str = "exact"
    eot: int = 4
    eps: float | None = None
    steps: int | None = None
    targeted: bool | None = None
    seed: int = 0
    snr: float | None = None
    masking: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "method", spec_of(self.method))
        if self.gradient not in GRADIENTS:
            raise InputError(f"gradient {self.gradient}: expected {', '.join(GRADIENTS)}")
        if len(self.given_budgets) > 1:
            raise InputError(f"{' and '.join(map(str, self.given_budgets))}: give one budget")
        self.budget.check()
        check_count("eot", self.eot)
        check_count("steps", self.step_count)
        object.__setattr__(self, "seed", checked_seed(self.seed))

    @property
    def recipe(self) -> Method:
        return find_method(str(self.method))

    @property
    def given_budgets(self) -> list[Budget]:
        return [Budget(kind, getattr(self, kind)) for kind in KINDS if getattr(self, kind) is not None]

    @property
    def budget(self) -> Budget:
        return [*self.given_budgets, self.recipe.budget][0]

    @property
    def step_count(self) -> int:
        return self.recipe.default_steps(self.draws) if self.steps is None else self.steps

    @property
    def total_steps(self) -> int:
        return self.recipe.total_steps(self.step_count)

    @property
    def needs_decoy(self) -> bool:
        return self.recipe.targeted if self.targeted is None else self.targeted

    @property
    def draws(self) -> int:
        return 0 if self.gradient == "none" else self.eot
