"""The authors' checkpoints and phoneme table, read as published and without running pickled code."""

import json
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robust.defenses.checkpoints import PAPER_STAGE1, PAPER_STAGE2, build_stage1, build_stage2
from robust.defenses.stage1 import WaveformDiffusion
from robust.defenses.stage2 import SpectrogramDiffusion
from robust.errors import InputError

DIFFWAVE_NAMES = {
    "residual_layer.residual_blocks": "blocks",
    "residual_layer.": "",
    "final_conv.2.conv": "output",
    ".0.conv.": ".",
    ".conv.": ".",
}
FIXED_SETTINGS = {
    "backbone_score": "ncsnpp",
    "backbone_denoiser": "none",
    "condition": "post_denoiser",
    "use_text": True,
    "sde": "ouve",
    "n_fft": 510,
    "spec_abs_exponent": 0.5,
}
WINDOW_POWERS = {"hann": 1.0, "sqrthann": 0.5}


class DataModuleStandIn:
    """The checkpoint names the authors' data class, which it never needs."""


@contextmanager
def checkpoint_in(path: Path, network: str) -> Iterator[dict[str, Any]]:
    """Whatever does not fit while the block reads it is reported as the wrong file."""
    try:
        with torch.serialization.safe_globals([(DataModuleStandIn, "sgmse.data_module.SpecsDataModule")]):
            contents = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path}: not a plain checkpoint; loading it could run code, so it is refused"
        ) from error
    except Exception as error:  # a cut or foreign file can fail anywhere in torch's reader
        raise InputError(f"{path}: truncated or not a PyTorch checkpoint") from error
    try:
        yield contents
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise InputError(f"{path}: does not hold PhonePuRe's {network} in the published layout") from error


def diffwave_name(published: str) -> str:
    for theirs, ours in DIFFWAVE_NAMES.items():
        published = published.replace(theirs, ours)
    return published


def load_stage1(path: Path) -> WaveformDiffusion:
    with checkpoint_in(path, "DiffWave") as contents:
        state = {diffwave_name(key): value for key, value in contents["model_state_dict"].items()}
        state["output.weight"] = state["output.weight"].squeeze(2)
        blocks = sum(bool(re.fullmatch(r"blocks\.\d+\.fc_t\.bias", key)) for key in state)
        stage = build_stage1(
            {**PAPER_STAGE1, "network": {"width": len(state["init_conv.bias"]), "blocks": blocks}}
        )
        stage.network.load_state_dict(state)
    return stage.requires_grad_(False).eval()


def load_stage2(path: Path, labels: list[str], table: Tensor) -> SpectrogramDiffusion:
    with checkpoint_in(path, "NCSN++") as contents:
        # The averaged weights are an unnamed list in the order of the file's own keys.
        names = [key.removeprefix("score_net.") for key in contents["state_dict"]]
        values = contents["ema"]["shadow_params"] if "ema" in contents else contents["state_dict"].values()
        state = {f"score.{name}": value for name, value in zip(names, values, strict=True)}
        network = {"labels": labels, "width": len(state["score.all_modules.3.bias"])}
        stage = build_stage2({**stage2_settings(contents["hyper_parameters"], path), "network": network})
        stage.network.load_state_dict({**state, "table": torch.cat([0 * table[:1], table])})
    return stage.requires_grad_(False).eval()


def stage2_settings(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """The checkpoint's own settings, and the paper's where it has none."""
    for name, expected in FIXED_SETTINGS.items():
        if stored.get(name, expected) != expected:
            raise InputError(
                f"{path}: was trained with {name} {stored[name]!r}; only {expected!r} is supported"
            )

    def renamed(**names: str) -> dict[str, Any]:
        return {ours: stored[theirs] for ours, theirs in names.items() if theirs in stored}

    window = {"window_power": WINDOW_POWERS[stored.get("window", "hann")]}
    return {
        **PAPER_STAGE2,
        "sampler": PAPER_STAGE2["sampler"] | renamed(end_time="t_eps"),
        "sde": renamed(gamma="theta", sigma_min="sigma_min", sigma_max="sigma_max"),
        "spectrogram": PAPER_STAGE2["spectrogram"] | window | renamed(hop="hop_length", scale="spec_factor"),
    }


def read_phoneme_table(path: Path) -> tuple[list[str], Tensor]:
    """Labels and their mean spectra, rounded to one decimal as the authors do on loading."""
    rows = [line.split("\t") for line in path.read_text(encoding="utf-8").splitlines()]
    spectra = np.round([json.loads(values) for _, values in rows], 1)
    return [label for label, _ in rows], torch.from_numpy(spectra).float()
