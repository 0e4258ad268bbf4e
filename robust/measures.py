"""What a protection costs a listener, and how sure a rate is."""

import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from robust.audio import RATE
from robust.errors import needs_extra

RESAMPLES = 4000


def snr(clean: Tensor, changed: Tensor) -> float:
    """In decibels; infinite if nothing changed."""
    return float(10 * (clean.square().sum() / (changed - clean).square().sum()).log10())


def stoi(clean: Tensor, changed: Tensor) -> float | None:
    """Short-time objective intelligibility, or None for a clip with too little speech to have one."""
    import pystoi

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Not enough STFT frames")  # pystoi would return a made-up 1e-5
        try:
            return float(pystoi.stoi(clean.numpy(), changed.numpy(), RATE))
        except RuntimeWarning:
            return None


@cache
def quality_model() -> nn.Module:
    with needs_extra("mos"):
        import distillmos

    with redirect_stdout(None):  # it announces itself
        return distillmos.ConvTransformerSQAModel().eval()


@torch.no_grad()
def predicted_mos(audio: Tensor) -> float:
    """Distill-MOS's estimate of a listener's opinion, from 1 to 5."""
    return float(quality_model()(audio[None]))


def speaker_interval(outcomes: Sequence[bool], speakers: Sequence[str]) -> tuple[float, float]:
    """A 95% Bayesian bootstrap interval for the share of true outcomes, resampling whole speakers.

    Half a speaker of each outcome is added (Jeffreys' prior), so that agreement among a few speakers
    does not read as certainty.
    """
    _, index = np.unique(speakers, return_inverse=True)
    trials, hits = np.bincount(index), np.bincount(index, np.asarray(outcomes, float))
    weights = np.random.default_rng(0).dirichlet([*np.ones(len(trials)), 0.5, 0.5], RESAMPLES)
    typical = trials.mean()
    low, high = np.quantile(
        weights @ [*hits, 0, typical] / (weights @ [*trials, typical, typical]), [0.025, 0.975]
    )
    share = float(np.mean(outcomes))
    return min(float(low), share), max(float(high), share)
