"""The one training loop. After a kill it resumes from its checkpoint."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from robust.devices import fast_dtype
from robust.errors import GradientError
from robust.files import replacing
from robust.noise import seed_for
from robust.progress import progress_bar

CHECKPOINT_SECONDS = 60
WARM_UP = 0.03
log = logging.getLogger(__name__)


def mixed_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=fast_dtype(device) == torch.bfloat16)


def optimisers_for(model: nn.Module) -> list[torch.optim.Optimizer]:
    """Muon for the matrices, which it trains in fewer steps than Adam, and AdamW for the rest."""
    matrices = [p for p in model.parameters() if p.ndim == 2 and min(p.shape) >= 16]
    others = [p for p in model.parameters() if p.ndim != 2 or min(p.shape) < 16]
    return [
        torch.optim.Muon(matrices, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0),
    ]


def fit(
    model: nn.Module, batch_loss: Callable[[], Tensor], steps: int, rate: float, seed: int, checkpoint: Path
) -> None:
    """Minimise `batch_loss`, which draws its batch from torch's global generator."""
    optimisers, start = optimisers_for(model), 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
        model.load_state_dict(saved["model"])
        for optimiser, state in zip(optimisers, saved["optimisers"], strict=True):
            optimiser.load_state_dict(state)
        start = saved["step"]
    saved_at, losses = time.monotonic(), []
    with progress_bar(f"Training {checkpoint.stem}", steps - start) as advance:
        for step in range(start, steps):
            torch.manual_seed(seed_for("train", seed, step))
            loss = batch_loss()
            loss.backward()
            if not nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                raise GradientError(f"{checkpoint.stem}: the gradient is not finite at step {step}")
            for optimiser in optimisers:
                for group in optimiser.param_groups:
                    group["lr"] = rate * min((step + 1) / (WARM_UP * steps), 1 - step / steps)
                optimiser.step()
                optimiser.zero_grad()
            losses.append(loss.item())
            advance(1)
            if step + 1 == steps or time.monotonic() - saved_at > CHECKPOINT_SECONDS:
                states = [optimiser.state_dict() for optimiser in optimisers]
                with replacing(checkpoint) as scratch:
                    torch.save({"step": step + 1, "model": model.state_dict(), "optimisers": states}, scratch)
                log.info("%s: step %d, loss %.4f", checkpoint.stem, step + 1, sum(losses) / len(losses))
                saved_at, losses = time.monotonic(), []
    model.requires_grad_(False).eval()
