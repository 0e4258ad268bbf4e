"""The one training loop. After a kill it resumes from its checkpoint."""

import io
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from robust.devices import fast_dtype
from robust.errors import GradientError
from robust.files import replacing
from robust.noise import seed_for
from robust.progress import progress_bar

CHECKPOINT_SECONDS = 60
log = logging.getLogger(__name__)


class Learner(Protocol):
    model: nn.Module

    def update(self, step: int, steps: int) -> bool:
        """Apply the model's gradients. False ends the training early."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def mixed_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=fast_dtype(device) == torch.bfloat16)


def fit(learner: Learner, batch_loss: Callable[[], Tensor], steps: int, seed: int, checkpoint: Path) -> None:
    """Minimise `batch_loss`, which draws its batch from torch's global generator."""
    model, start = learner.model, 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location=next(model.parameters()).device, weights_only=True)
        model.load_state_dict(saved["model"])
        learner.load_state_dict(saved)
        start = saved["step"]
    saved_at, losses = time.monotonic(), []
    with progress_bar(f"Training {checkpoint.stem}", steps - start) as advance:
        for step in range(start, steps):
            torch.manual_seed(seed_for("train", seed, step))
            model.zero_grad()
            loss = batch_loss()
            loss.backward()
            if not nn.utils.get_total_norm(
                [p.grad for p in model.parameters() if p.grad is not None]
            ).isfinite():
                raise GradientError(f"{checkpoint.stem}: the gradient is not finite at step {step}")
            reached = step + 1 if learner.update(step, steps) else steps
            losses.append(loss.item())
            advance(1)
            if reached == steps or time.monotonic() - saved_at > CHECKPOINT_SECONDS:
                state = io.BytesIO()  # torch.save would hide a full disk's error
                torch.save({"step": reached, "model": model.state_dict(), **learner.state_dict()}, state)
                with replacing(checkpoint) as scratch:
                    scratch.write_bytes(state.getbuffer())
                log.info("%s: step %d, loss %.4f", checkpoint.stem, step + 1, sum(losses) / len(losses))
                saved_at, losses = time.monotonic(), []
            if reached == steps:
                break
