"""The cells of a run: each is one protection, or a control, applied to every clip."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product, starmap
from typing import Any

from robust.adaptive.settings import Settings
from robust.attacks.budget import KINDS, Budget
from robust.defenses.catalog import NONE, chained, links_of, purifier_label
from robust.errors import InputError
from robust.experiments.sweep.config import BenchmarkConfig, RunConfig, SweepConfig
from robust.plugins import label_of

CLEAN, NOISE = "clean", "noise"
FINISHED = "finished"  # in the cloner's place, for clones that were made elsewhere
BUDGET_COLUMNS = {kind: kind if kind == "eps" else f"{kind}_budget" for kind in KINDS}
UNBOUNDED = Budget("eps", 1.0)


ABLATIONS = (
    *("no-stage1", "no-stage2", "no-phonemes", "quantise", "lpc", "shelving", "resample"),
    *("mean", "median", "lowpass", "bandpass", "diffspec"),
)


@dataclass(frozen=True)
class Cell:
    """Without a budget, its audio was protected elsewhere and `method` is only a label."""

    method: str
    budget: Budget | None = None
    gradient: str = "none"
    eot: int = 0
    against: str = NONE
    """The purifier that it adapts to."""
    steps: int = 0
    targeted: bool | None = None
    seed: int = 0
    suffix: str = ""
    """Names its steps and seed, where they are not the first that its run folder was given."""

    @property
    def name(self) -> str:
        if self.budget is None:
            return f"given{self.suffix}/{self.method}"
        name = (
            f"{label_of(self.method)}_{self.gradient}_eot{self.eot}_{self.budget.kind}{self.budget.amount!r}"
        )
        against = "" if self.against in (NONE, "phonepure") else f"_{purifier_label(self.against)}"
        return name + against + self.suffix

    @property
    def is_optimised(self) -> bool:
        return self.steps > 0

    @property
    def settings(self) -> Settings:
        """A budget of the method's own kind is its default, so it needs no setting."""
        budget: dict[str, Any] = {
            kind: amount for kind, amount in self.amounts().items() if amount is not None
        }
        draws = max(1, self.eot)
        return Settings(
            self.method,
            self.gradient,
            draws,
            steps=self.steps,
            targeted=self.targeted,
            seed=self.seed,
            **budget,
        )

    @property
    def needs_decoy(self) -> bool:
        return self.is_optimised and self.settings.needs_decoy

    @property
    def shared_by(self) -> str | None:
        return self.settings.recipe.shared_by if self.is_optimised else None

    def amounts(self) -> dict[str, float | None]:
        return {
            kind: self.budget.amount if self.budget and self.budget.kind == kind else None for kind in KINDS
        }

    def columns(self) -> dict[str, Any]:
        return {
            "cell": self.name,
            "method": label_of(self.method) if self.budget else self.method,
            "gradient": self.gradient,
            "eot": self.eot,
            "budget": str(self.budget) if self.budget else None,
            **{BUDGET_COLUMNS[kind]: amount for kind, amount in self.amounts().items()},
            "against": purifier_label(self.against),
            "steps": self.steps,
            "seed": self.seed,
        }


CLEAN_CELL = Cell(CLEAN, Budget("eps", 0.0))
Plan = dict[Cell, list[str]]
"""Each cell, and the purifiers that it is scored under."""


def choices_around(purifier: str) -> list[str]:
    """An impostor with this purifier may also skip it, or stop after PhonePuRe's first stage."""
    *before, last = links_of(purifier)
    first = last._replace(core=last.core.replace("phonepure", "stage1", 1), stage2_steps=None)
    return [NONE, *([chained([*before, first])] if last.name == "phonepure" else []), purifier]


def named_purifiers(config: RunConfig) -> list[str]:
    """PhonePuRe comes once for each pair of step counts."""

    def stepped(purifier: str, first: int, second: int) -> str:
        return chained(
            [
                link._replace(
                    stage1_steps=first or link.stage1_steps, stage2_steps=second or link.stage2_steps
                )
                if link.name == "phonepure"
                else link
                for link in links_of(purifier)
            ]
        )

    grid = product(config.purifier, config.stage1_steps or [0], config.stage2_steps or [0])
    return list(dict.fromkeys(starmap(stepped, grid)))


def plan_sweep(config: SweepConfig, first_steps: int | None) -> Plan:
    """The three controls, then the grid with its cheapest cells first. A senseless value raises."""
    budgets = [Budget(kind, amount) for kind in KINDS for amount in getattr(config, kind)]
    for method in config.method:
        if label_of(method) in (CLEAN, NOISE):
            raise InputError(f"method {label_of(method)}: a control has this name; rename it")

    def cells(gradient: str = "none", eot: int = 0, against: str = NONE) -> Iterator[Cell]:
        for method, given_steps in product(config.method, config.steps or [None]):
            default = Settings(method, gradient, max(1, eot), steps=given_steps)
            steps, plain = default.step_count, replace(default, steps=first_steps).step_count
            suffix = f"_steps{steps}" * (steps != plain)
            for budget in budgets or [default.budget]:
                yield Cell(method, budget, gradient, eot, against, steps, config.targeted, suffix=suffix)

    unadapted, attacked = list(cells()), named_purifiers(config)
    grid = [
        cell
        for eot, gradient, purifier in product(sorted(config.eot), config.gradient, attacked)
        if gradient != "none" and purifier != NONE
        for cell in cells(gradient, eot, purifier)
    ]
    for cell, gradient in product(unadapted, config.gradient):
        replace(cell.settings, gradient=gradient)  # checks each budget, and a gradient that no cell uses
    noise = [Cell(NOISE, cell.budget) for cell in unadapted if cell.budget != UNBOUNDED]
    also = [*config.also, *(ABLATIONS if config.ablations else ())]
    if config.gradient == ("none",) and not isinstance(config, BenchmarkConfig):
        also.insert(0, "stage1")
    faced = [choice for purifier in attacked for choice in choices_around(purifier)] if grid else attacked
    plan = {cell: [NONE, *faced, *also] for cell in (CLEAN_CELL, *noise, *unadapted)}
    plan |= {cell: [*choices_around(cell.against), *also] for cell in grid}
    for name, uses in Counter(cell.name for cell in plan).items():
        if uses > 1:
            raise InputError(f"{name}: two different cells have this name; rename a method or a budget")
    return {cell: list(dict.fromkeys(purifiers)) for cell, purifiers in plan.items()}


def with_seeds(plan: Plan, seeds: Sequence[int], first_seed: int) -> Plan:
    """The controls are repeated too, since a seed also draws the impostor's noise and the clones' words."""
    return {
        replace(cell, seed=seed, suffix=cell.suffix + f"_seed{seed}" * (seed != first_seed)): purifiers
        for seed in seeds
        for cell, purifiers in plan.items()
    }


def with_moves(asked: Plan, moves: Sequence[str]) -> Plan:
    """Under a suite every cell faces its moves, and every purifier that any cell was asked to face."""
    faced = list(dict.fromkeys([*moves, *(purifier for own in asked.values() for purifier in own)]))
    return dict.fromkeys(asked, faced) if moves else asked


def clone_folder(purifier: str, cloner: str) -> str:
    return f"clone-{purifier}" if cloner == "converter" else f"clone-{purifier}-{cloner}"
