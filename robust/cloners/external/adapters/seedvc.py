"""SeedVC, from a checkout of Plachtaa/seed-vc: its own `inference.py`, made to load only once."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

# Its defaults, which it keeps in a parser that cannot be imported.
DEFAULTS = {
    "diffusion_steps": 30,
    "length_adjust": 1.0,
    "inference_cfg_rate": 0.7,
    "f0_condition": False,
    "auto_f0_adjust": False,
    "semi_tone_shift": 0,
    "checkpoint": None,
    "config": None,
}


class Adapter:
    def __init__(self, folder: Path, device: str) -> None:
        os.chdir(folder)  # it downloads into ./checkpoints
        import inference

        self.weights: list[str] = []
        download = inference.load_custom_model_from_hf

        def download_and_note(*arguments: Any, **options: Any) -> Any:
            paths = download(*arguments, **options)
            self.weights += paths if isinstance(paths, tuple) else [paths]
            return paths

        inference.load_custom_model_from_hf = download_and_note
        inference.device = torch.device(device)
        self.options = {**DEFAULTS, "fp16": device == "cuda"}
        models = inference.load_models(Namespace(**self.options))
        inference.load_models = lambda options: models
        self.convert = inference.main

    def clone(self, reference: Path, content: Path, text: str, out: Path) -> None:
        folder = out.with_suffix("")  # it chooses the file's name
        self.convert(
            Namespace(source=str(content), target=str(reference), output=str(folder), **self.options)
        )
        (written,) = folder.iterdir()
        written.replace(out)
