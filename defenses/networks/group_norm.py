"""Group normalisation with a quick input gradient for frozen weights on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn


class GroupNorm(nn.GroupNorm):
    """PyTorch's channels-last CPU backward pass takes over ten times its forward pass for narrow groups."""

    def forward(self, x: Tensor) -> Tensor:
        frozen = x.requires_grad and not self.weight.requires_grad
        if frozen and x.is_cpu and not x.is_contiguous() and not torch.compiler.is_compiling():
            return FrozenGroupNorm.apply(x, self.weight, self.bias, self.num_groups, self.eps)
        return super().forward(x)


class FrozenGroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        batch, channels, height, width = x.shape
        y, mean, scale = torch.native_group_norm(
            x, weight, bias, batch, channels, height * width, groups, eps
        )
        ctx.save_for_backward(x, weight, mean, scale)
        return y

    @staticmethod
    def backward(ctx: Any, above: Tensor) -> tuple[Tensor | None, ...]:
        """dx = a·above + b·x + c, with a, b and c constant over each channel."""
        x, weight, mean, scale = ctx.saved_tensors
        batch, groups = mean.shape
        mean, scale, weight = mean.float().unsqueeze(2), scale.float().unsqueeze(2), weight.view(groups, -1)

        def group_mean(values: Tensor) -> Tensor:
            sums = values.sum((2, 3)).float().view(batch, groups, -1)
            return (sums * weight).mean(2, keepdim=True) / x[0, 0].numel()

        def per_channel(values: Tensor) -> Tensor:
            return values.expand(batch, *weight.shape).reshape(batch, -1, 1, 1).to(x.dtype)

        plain = group_mean(above)
        slope = (mean * plain - group_mean(above * x)) * scale**3
        found = (x * per_channel(slope)).add_(per_channel(-slope * mean - plain * scale))
        return found.addcmul_(above, per_channel(scale * weight)), None, None, None, None
