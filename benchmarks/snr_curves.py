"""dSVA under the impostor's best move against SNR, for each method beside white noise.

python benchmarks/snr_curves.py SPEECH OUT
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

import robust
from robust.corpus import Clip, load_clips
from robust.experiments.sweep.inputs import shortest
from robust.noise import generator_for

SNRS, SPEAKERS = (10, 15, 20), 10
METHODS: dict[str, dict[str, Any]] = {
    "disguise": {"eot": 1},
    "adaptive": {"eot": 1},
    "attackvc": {"gradient": "none"},
    "antifake": {"gradient": "none", "steps": 100},
    "voiceguard": {"gradient": "none", "steps": 100},
}


def under_white_noise(clip: Clip, snr: float) -> Clip:
    noise = torch.randn(clip.samples, generator=generator_for("white", clip.name))
    return clip.with_audio((clip.audio + noise * clip.audio.std() * 10 ** (-snr / 20)).clamp(-1, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    clean = [clip.load() for clip in shortest(load_clips(options.speech), 1)[:SPEAKERS]]
    protected = {f"white_{snr}": [under_white_noise(clip, snr) for clip in clean] for snr in SNRS}
    for method, settings in METHODS.items():
        protected |= {f"{method}_{snr}": robust.protect(clean, method, snr=snr, **settings) for snr in SNRS}
    summary = robust.evaluate(clean, protected, draws=1, mos=True, out=options.out).summary
    cells = summary.query("method != 'clean' and verifier == 'ge2e'").drop_duplicates("method")
    print(
        cells[["method", "snr", "stoi", "mos", "dsva_best_move", "best_move"]].round(2).to_string(index=False)
    )

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    curves = cells.sort_values("snr").groupby(cells.method.str.partition("_")[0])
    for (name, curve), marker in zip(curves, "os^DvX", strict=True):
        label = "white noise" if name == "white" else name
        axes.plot(curve.snr, curve.dsva_best_move, marker=marker, fillstyle="none", label=label)
    axes.set(xlabel="SNR as measured (dB)", ylabel="dSVA under the best move", ylim=(-0.03, 1.03))
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(options.out / "best_move_vs_snr.png", dpi=130)


if __name__ == "__main__":
    main()
