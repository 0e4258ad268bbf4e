"""What `protect` achieves under the standard impostor, by encoders that it attacked and that it never saw.

python benchmarks/verdict.py CLEAN OUT --judges campplus=FOLDER openvoice=FOLDER --theirs PROTECTED
"""

import argparse
from pathlib import Path
from typing import Any

import robust
from robust.corpus import Clip, load_clips
from robust.experiments.sweep.inputs import shortest

VERDICT = ["method", "verifier", "snr", "stoi", "mos", "dsva_best_move", "dsva_any_move", "best_move"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clean", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--judges", nargs="+", required=True, help="encoders besides GE2E")
    parser.add_argument("--theirs", type=Path, help="another tool's versions of the clean clips")
    parser.add_argument("--rows", nargs="+", choices=["default", "snr20", "named"], default=["default"])
    parser.add_argument("--speakers", type=int, help="how many, in the order of their names (default: all)")
    options = parser.parse_args()
    clips = shortest(load_clips(options.clean), 2)
    speakers = sorted({clip.speaker for clip in clips})[: options.speakers]
    clean = [clip.load() for clip in clips if clip.speaker in speakers]
    encoders = ["ge2e", *options.judges]

    def judge(name: str, protected: list[Clip], attacked: list[str]) -> None:
        out = options.out / name
        run = robust.evaluate(
            clean, {name: protected}, verifier=encoders, encoder=attacked, draws=1, mos=True, out=out
        )
        print(run.summary.drop_duplicates(["method", "verifier"])[VERDICT].round(2).to_string(index=False))
        moves = run.moves[run.moves.method == name]
        print(moves.pivot_table("voice_match", "purifier", "verifier").round(2).to_string(), flush=True)

    settings: dict[str, dict[str, Any]] = {
        "default": {},
        "snr20": {"snr": 20},
        "named": {"encoder": encoders},
    }
    for name in options.rows:
        judge(name, robust.protect(clean, **settings[name]), settings[name].get("encoder", []))
    if options.theirs:
        theirs = {clip.name: clip for clip in load_clips(options.theirs)}
        judge("theirs", [theirs[clip.name] for clip in clean], [])


if __name__ == "__main__":
    main()
