"""Running a sampler so that its exact gradient needs no more memory for more steps."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def run_steps(step: Callable[[Tensor, int], Tensor], state: Tensor, steps: int, kept: int) -> Tensor:
    """Apply `step` for each index. Only the last `kept` steps hold on to their activations.

    The others keep their input alone and are rebuilt one at a time, noise included, on the way back.
    """
    for index in range(steps):
        if torch.is_grad_enabled() and index < steps - kept:
            state = checkpoint(step, state, index, use_reentrant=False, preserve_rng_state=False)
        else:
            state = step(state, index)
    return state
