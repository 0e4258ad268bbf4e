"""Checkpoints in the authors' layout, filled by the rule that the golden data was made with."""

import json
import shutil
import sys
import types
import zlib
from unittest import mock

import numpy as np
import torch

HYPER_PARAMETERS = {
    "backbone_score": "ncsnpp", "backbone_denoiser": "none", "condition": "post_denoiser", "use_text": True,
    "sde": "ouve", "theta": 1.5, "sigma_min": 0.05, "sigma_max": 0.5, "t_eps": 0.03, "n_fft": 510,
    "hop_length": 128, "window": "hann", "spec_factor": 0.33, "spec_abs_exponent": 0.5,
}  # fmt: skip


def filled(key, shape):
    u = np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, shape)
    if key.endswith("weight_g") or (len(shape) == 1 and key.endswith("weight")):
        return 1 + u / 4
    if len(shape) == 1:
        return 16 * u if key.endswith("W") else u / 10
    return u * np.sqrt(3 / np.prod(shape[1:]))


def state(reference, network, size):
    shapes = json.loads((reference / f"{network}.json").read_text())[size]["shapes"]
    return {key: torch.from_numpy(filled(key, shape)).float() for key, shape in shapes.items()}


def write_refinement(path, averaged, **changes):
    """Only the averaged weights are the right ones."""
    module = types.ModuleType("sgmse.data_module")
    module.SpecsDataModule = type("SpecsDataModule", (), {"__module__": module.__name__})
    checkpoint = {
        "state_dict": {f"score_net.{key}": torch.zeros_like(value) for key, value in averaged.items()},
        "ema": {
            "decay": 0.999,
            "num_updates": 5,
            "shadow_params": list(averaged.values()),
            "collected_params": None,
        },
        "hyper_parameters": {**HYPER_PARAMETERS, "data_module_cls": module.SpecsDataModule, **changes},
        "pytorch-lightning_version": "1.8.3",
    }
    with mock.patch.dict(sys.modules, {"sgmse": module, module.__name__: module}):
        torch.save(checkpoint, path)


def write_folder(folder, reference, size):
    torch.save(
        {"model_state_dict": state(reference, "diffwave", size), "optimizer_state_dict": {}},
        folder / "purification.pkl",
    )
    write_refinement(folder / "refinement.ckpt", state(reference, "ncsnpp", size))
    shutil.copyfile(reference / "amps_avg_libri_spec.txt", folder / "amps_avg_libri_spec.txt")
    return folder
