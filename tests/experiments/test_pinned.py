"""Results that a change to the code's design must keep, to rounding. Run as a script, it pins them."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import pytest

from robust.__main__ import main
from robust.adaptive.protection import Protector
from robust.adaptive.settings import Settings
from robust.corpus import DEMO, demo_clips, load_clips
from robust.defenses.phonepure import PhonePuRe
from robust.encoders.ge2e import GE2E
from robust.experiments.sweep.impostor import SUITES
from robust.strangers import Strangers

DATA = Path(__file__).parents[1] / "data"
PINNED = DATA / "pinned.json"
CLIP = DEMO / "librivox-reader" / "disposed.flac"
EXACTLY = ["--precision", "float32", "--device", "cpu", "--workers", "1"]
SWEEP = ["adaptive", "--eot", "1", "--steps", "2", "--snr", "20", "--gradient", "exact", "--draws", "2"]
ROUNDING = 2e-3
WITHOUT_BFLOAT16 = {"ATEN_CPU_CAPABILITY": "avx2"}  # the converter's fit would use it on some machines only


def signature(clip, clean=0):
    """The level of each eighth of the audio, or of its change, and how its first difference compares."""
    signal = clip.audio - clean
    return [float(part.std() / signal.std()) for part in (*signal.tensor_split(8), signal.diff())]


def protections(folder):
    protector, clip = Protector(PhonePuRe.load(), "cpu", "float32"), demo_clips()[2]
    decoy = Strangers(protector.verifier).decoy(clip, protector.verifier.embed([clip])[0]).load()
    cases = [
        *product(["adaptive"], ["none", "bpda", "surrogate", "exact"], [{"snr": 20}]),
        *product(["attackvc", "voiceguard"], ["bpda"], [{"eps": 0.01}]),
        ("antifake", "none", {"snr": 20}),
        ("adaptive", "none", {"masking": -10}),
    ]
    return {
        f"{method} {gradient} {budget}": signature(protected, clip.audio)
        for method, gradient, budget in cases
        for settings in [Settings(method, gradient, eot=2, steps=2, **budget)]
        for protected in protector.protect([clip], settings, [decoy] if settings.needs_decoy else None)
    }


def commands(folder):
    options = {
        "protect": [*EXACTLY, "--method", "adaptive", "--steps", "2", "--impostor", "paper"],
        "purify": [],
        "clone": [],
    }
    for command, more in options.items():
        line = [
            sys.executable,
            "-m",
            "robust",
            command,
            CLIP,
            "--out",
            folder / command,
            "--seed",
            "3",
            *more,
        ]
        subprocess.run(line, check=True, env=os.environ | WITHOUT_BFLOAT16)
    record = json.loads((folder / "protect" / "disposed.json").read_text())
    signatures = {command: signature(load_clips(folder / command)[0]) for command in options}
    return signatures | {"verdict": [record["snr"], record["measured"]["similarity"]]}


@pytest.mark.slow
@pytest.mark.parametrize("measure", [protections, commands])
def test_results_are_as_pinned(measure, tmp_path):
    pinned = json.loads(PINNED.read_text())[measure.__name__]
    assert measure(tmp_path) == {name: pytest.approx(row, abs=ROUNDING) for name, row in pinned.items()}


@pytest.mark.slow
def test_a_sweep_protects_and_scores_as_release_0_3_did(tmp_path, monkeypatch):
    from runs import table

    shutil.unpack_archive(DATA / "format3.tar.xz", tmp_path / "then", filter="data")
    # Its steps ran the voice detector on every draw.
    each_window = GE2E.each_window
    monkeypatch.setattr(GE2E, "each_window", lambda encoder, rows, speech=(): each_window(encoder, rows))
    earlier = table(tmp_path / "then/moves.csv")
    moves = tuple(dict.fromkeys(row["purifier"] for row in earlier))
    monkeypatch.setitem(SUITES, "standard", SUITES["standard"]._replace(purifiers=moves))
    assert main([*SWEEP, *EXACTLY, "--per-speaker", "1", "--out", str(tmp_path / "now")]) == 0
    for then, now in zip(earlier, table(tmp_path / "now/moves.csv"), strict=True):
        for column in ("method", "gradient", "purifier", "cloner", "verifier", "clips"):
            assert now[column] == then[column]
        if then["gradient"] == "exact" and "reversal" in then["purifier"]:
            continue  # a second descent through the purifier magnifies the first one's rounding a hundredfold
        for column in ("voice_similarity", "separation", "snr", "stoi"):
            assert float(now[column]) == pytest.approx(float(then[column]), abs=5 * ROUNDING)
        if then["similarity"]:
            assert float(now["similarity"]) == pytest.approx(float(then["similarity"]), abs=10 * ROUNDING)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        results = {measure.__name__: measure(Path(scratch)) for measure in (protections, commands)}
    PINNED.write_text(json.dumps(results, indent=1))
