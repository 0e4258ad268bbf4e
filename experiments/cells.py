"""The cells of a sweep: each is one protection, or a control, applied to every clip."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any

from robust.adaptive.settings import Settings

CLEAN, NOISE = "clean", "noise"


@dataclass(frozen=True, order=True)
class Cell:
    method: str
    gradient: str = "none"
    eot: int = 0
    eps: float = 0.0

    @property
    def name(self) -> str:
        return f"{self.method}_{self.gradient}_eot{self.eot}_eps{self.eps!r}"

    @property
    def is_optimised(self) -> bool:
        return self.method not in (CLEAN, NOISE)

    @property
    def label(self) -> str:
        return f"{self.method}, {self.gradient}" if self.is_optimised else self.method

    def settings(self, common: Settings) -> Settings:
        return replace(common, method=self.method, gradient=self.gradient, eot=max(1, self.eot), eps=self.eps)

    def columns(self) -> dict[str, Any]:
        return asdict(self)


def plan(
    common: Settings, gradients: Sequence[str], eots: Sequence[int], budgets: Sequence[float]
) -> list[Cell]:
    """The three controls, then the grid with its cheapest cells first. A senseless value raises."""
    grid = [
        replace(common, gradient=g, eot=n, eps=eps) for n, g, eps in product(sorted(eots), gradients, budgets)
    ]
    cells = [
        Cell(CLEAN),
        *(Cell(NOISE, eps=eps) for eps in budgets),
        *(Cell(common.method, eps=eps) for eps in budgets),
        *(Cell(point.method, point.gradient, point.draws, point.eps) for point in grid),
    ]
    return list(dict.fromkeys(cells))
