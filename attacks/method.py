"""What makes a protection method."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from math import ceil

from torch import Tensor

from robust.attacks.budget import Allowance, Budget
from robust.attacks.descent import Descent, Momentum, Parameters, Penalty, Rule
from robust.audio import RATE
from robust.encoders.encoder import Encoder
from robust.errors import InputError
from robust.noise import Noise

Loss = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Compares what an impostor would have with the owner's, and with the decoy's. Lower is better protected."""


def looped(position: Tensor, allowance: Allowance) -> Tensor:
    samples = len(allowance.clean)
    return allowance.change(position.repeat(samples // len(position) + 1)[:samples])


@dataclass(frozen=True)
class Method:
    """A loss and an update rule for the one descent loop, with its defaults."""

    loss: Loss | None = None
    """Of (rows, size) embeddings, with a value for each row."""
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
    layer: str | None = None
    """A module of the encoder. `loss` then takes its output for one clip, in place of embeddings."""
    waveform_loss: Loss | None = None
    """Of one clip's samples. It is added to `loss`, and without that no encoder is attacked."""
    parameters: Parameters | None = None
    shared_by: str | None = None
    """speaker or corpus: all their clips take one set of parameters, by default a second that is looped."""
    name: str = ""
    enough_eot: int | None = None
    """Beyond this EOT size, steps are surer, and their default number falls in proportion, to two fifths."""

    def __post_init__(self) -> None:
        settle = partial(object.__setattr__, self)
        settle("name", self.name or getattr(self.loss or self.waveform_loss, "__name__", ""))
        if self.loss is None:
            settle("encoders", ())
        if self.shared_by and not self.parameters:
            settle("parameters", Parameters((RATE,), looped))
        if fault := self.fault():
            raise InputError(f"method {self.name or type(self).__name__}: {fault}")

    def fault(self) -> str | None:
        if self.loss is None and (self.layer or self.waveform_loss is None):
            return "expected a loss, or a waveform_loss without a layer"
        if self.shared_by not in (None, "speaker", "corpus"):
            return f"expected shared_by to be speaker, corpus or None, not {self.shared_by!r}"
        if self.shared_by and self.parameters and callable(self.parameters.shape):
            return "shared parameters need one shape for clips of all lengths"
        if self.shared_by and type(self).run is not Method.run:
            return "its own `run` gives audio for each clip, and so no parameters to share"
        return None

    def under(self, budget: Budget) -> "Method":
        """The method whose `parameters`, `rule` and `run` spend this budget."""
        return self

    def for_segments(self) -> "Method":
        """The method that serves a segment of a longer recording."""
        return self

    def volumes(self, audio: Tensor, noise: Noise) -> Tensor | None:
        """For each draw, a gain that the clip gets before the purifier and loses after it."""
        return None

    def before_encoder(self, encoder: Encoder, audio: Tensor, seed: int) -> Tensor:
        return audio

    def loss_on(self, encoder: Encoder, step: int, draw: int | None) -> Loss | None:
        """Of one draw, or with None of the unpurified audio. The encoder skips what has no loss."""
        return self.loss

    def default_steps(self, draws: int) -> int:
        if not self.enough_eot or draws <= self.enough_eot:
            return self.steps
        return ceil(self.steps * max(self.enough_eot / draws, 0.4))

    def total_steps(self, steps: int) -> int:
        return steps

    def run(self, descent: Descent, steps: int) -> list[Tensor]:
        penalties = list(map(self.penalty, descent.allowances)) if self.penalty else []
        return descent.run(descent.rules(self.rule, steps), steps, penalties)
