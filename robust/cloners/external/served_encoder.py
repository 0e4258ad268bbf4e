"""A speaker encoder that lives in a cloner's process, differentiable through the pipe."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from robust.cloners.external.child import Child
from robust.encoders.encoder import Encoder


class Embed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, audio: Tensor, child: Child) -> Tensor:
        context.child = child
        context.save_for_backward(audio)
        _, (embedding,) = child.ask("embed", audio)
        return embedding.to(audio)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (audio,) = context.saved_tensors
        _, (pulled,) = context.child.ask("pull_back", audio, gradient)
        return pulled.to(audio), None


class ServedEncoder(Encoder):
    """It has no parameters, and its copies share the process."""

    def __init__(self, child: Child, identify: Callable[[], str]) -> None:
        super().__init__()
        self.name, self.child, self.identify = child.name, child, identify

    def identity(self) -> str:
        return self.identify()

    def forward(self, rows: Sequence[Tensor]) -> Tensor:
        return torch.stack([Embed.apply(row, self.child) for row in rows])
