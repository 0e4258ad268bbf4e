"""What makes a protection method."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from robust.attacks.budget import Allowance, Budget
from robust.attacks.descent import Descent, Penalty
from robust.attacks.losses import Loss
from robust.attacks.rules import Momentum, Rule


@dataclass(frozen=True)
class Method:
    """A loss and an update rule for the one descent loop. The rest are its defaults."""

    loss: Loss
    rule: type[Rule] = Momentum
    penalty: Callable[[Allowance], Penalty] | None = None
    steps: int = 40
    budget: Budget = field(default=Budget("eps", 0.01))
    targeted: bool = False
    unpurified_weight: float = 0
    """When adapting, the weight of the loss on unpurified audio, beside 1 for purified."""
    early_weight: float = 0
    """With exact gradients, the weight of the loss on what each earlier stage of the purifier gives."""
    encoders: tuple[str, ...] = ("ge2e",)
    encoder_weights: Mapping[str, float] = field(default_factory=dict)
    """By the encoder's name. Any other counts 1."""
    windowed: bool = False
    """Whether the loss is summed over GE2E's windows, and not taken of their mean."""
    searched_snrs: tuple[float, ...] = ()
    """The budgets that `protect` tries in turn, when it is given none."""

    def total_steps(self, steps: int) -> int:
        return steps

    def run(self, descent: Descent, steps: int) -> list[Tensor]:
        penalties = list(map(self.penalty, descent.allowances)) if self.penalty else []
        return descent.run(descent.rules(self.rule, steps), steps, penalties)
