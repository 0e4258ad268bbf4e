"""Judging a protected recording as an impostor would use it: in excerpts, each beside a clean control."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from robust.audio import RATE, SILENT_LEVEL
from robust.cloners.converter import Converter
from robust.corpus import Clip, demo_clips
from robust.defenses.aligners.sphinx import with_words
from robust.defenses.catalog import NONE, Purifiers, weights_label
from robust.devices import choose_device
from robust.encoders.encoder import Encoder
from robust.errors import InputError
from robust.experiments.options import ProtectConfig
from robust.experiments.parallel import ALIGNMENT_COST, moves_cost
from robust.experiments.report.formats import Table, figure
from robust.experiments.sweep.impostor import SUITES, Impostor, content_of, in_pools
from robust.experiments.sweep.plan import choices_around
from robust.experiments.sweep.scoring import Enrolment, Row, is_among, load_verifiers, score
from robust.progress import Advance
from robust.strangers import Strangers
from robust.verifier import Verifier

if TYPE_CHECKING:
    from pandas import DataFrame

EXCERPT, MOST_JUDGED, DRAWS = 5 * RATE, 60 * RATE, 2
SPEECH_SHARE = 0.2  # of the recording's level; a quieter excerpt is a pause
MARGIN = 0.03  # on GE2E's scale: other words or another draw move a clone's similarity by about this much
PROTECTED, BORDERLINE, UNPROTECTED, UNJUDGED = "protected", "borderline", "not protected", "cannot be judged"
UNTRIED = "not fully tried"


class Excerpt(NamedTuple):
    clean: Clip
    protected: Tensor
    mix: str = ""
    """Which of a recording's channels, or which sum or difference of them, it was cut from."""


def excerpt_spans(audio: Tensor) -> list[slice]:
    """Spread evenly, so they fall across the seams of a protection's segments."""
    last = max(0, len(audio) - EXCERPT)
    starts = torch.linspace(0, last, -(-min(len(audio), MOST_JUDGED) // EXCERPT))
    places = [slice(start, start + EXCERPT) for start in starts.long().tolist()]
    least = max(SILENT_LEVEL, SPEECH_SHARE * float(audio.std()))
    if spoken := [place for place in places if audio[place].std() >= least]:
        return spoken
    loudest = max(range(0, max(1, last), RATE), key=lambda at: float(audio[at : at + EXCERPT].std()))
    return [slice(loudest, loudest + EXCERPT)]


def tasks_of(excerpts: Sequence[Excerpt]) -> list[list[Excerpt]]:
    """One recording's excerpts, in the groups that the impostor may pool."""
    mixes = groupby(excerpts, lambda excerpt: excerpt.mix)
    return [list(pool) for _, of_mix in mixes for pool in in_pools(list(of_mix))]


class Auditor:
    def __init__(self, config: ProtectConfig, purifiers: Purifiers, attacked: Sequence[Encoder]) -> None:
        device, suite = choose_device(config.device), SUITES[config.impostor]
        self.verifiers, self.seed = load_verifiers(config.verifier, suite, device), config.seed
        for verifier in self.verifiers:
            if verifier.encoder.threshold is None:
                raise InputError(
                    f"verifier {verifier.name}: has no threshold, so `protect` cannot judge with it"
                )
        self.attacked = {verifier.name: is_among(verifier, attacked) for verifier in self.verifiers}
        self.impostor = Impostor(suite, purifiers, [Converter(device)], DRAWS, device)
        self.moves = list(dict.fromkeys([*suite.moves(), *choices_around(config.purifier)]))
        self.cost = 2 * ALIGNMENT_COST + moves_cost(suite.moves(), DRAWS)
        self.ge2e = Verifier(device)
        self.strangers = Strangers(self.ge2e, demo_clips())

    def rows(self, excerpts: Sequence[Excerpt], advance: Advance) -> list[Row]:
        """Of one group from `tasks_of`. A row is `counted` if its clean excerpt's clone is accepted."""
        clean = [replace(with_words(excerpt.clean), speaker="owner") for excerpt in excerpts]
        voices = self.ge2e.embed(clip.audio for clip in clean)
        contents = [
            content_of(self.strangers.content(*pair, self.seed).load())
            for pair in zip(clean, voices, strict=True)
        ]
        protected = [
            clip.with_audio(excerpt.protected) for clip, excerpt in zip(clean, excerpts, strict=True)
        ]
        controls = self.impostor.attempts(clean, contents, [NONE], self.seed)
        attempts = self.impostor.attempts(protected, contents, self.moves, self.seed)
        rows = []
        for clip, excerpt, control, tries in zip(clean, excerpts, controls, attempts, strict=True):
            for verifier in self.verifiers:
                voice = verifier.embed([clip.audio])
                enrolled = Enrolment(verifier.threshold, voice[0], voice[:0], voice[:0])
                facts = {
                    "excerpt": clip.name,
                    "mix": excerpt.mix,
                    "base_cloner": Converter.name,
                    "impostor": self.impostor.suite.version,
                    "attacked": self.attacked[verifier.name],
                    "near": verifier.encoder.level(self.ge2e.threshold - MARGIN),
                    "counted": any(row["accepted"] for row in score(control, verifier, enrolled)),
                }
                rows += [{**row, **facts, "voice": None} for row in score(tries, verifier, enrolled)]
        advance(self.cost * sum(clip.samples for clip in clean))
        return rows


def by_one_verifier(rows: "DataFrame") -> dict[str, Any]:
    """Clones that all fail prove something only if the clean clones of half of the excerpts pass."""
    controls, accepted = rows.drop_duplicates(["mix", "excerpt"]).counted, int(rows.accepted.sum())
    is_judged = controls.any() if accepted else controls.mean() >= 0.5
    moves = rows.groupby(["mix", "purifier", "cloner", "base_cloner"], sort=False, as_index=False)
    means = moves[["accepted", "similarity"]].mean()
    best = means.sort_values(["accepted", "similarity"], ascending=False).iloc[0]
    move = best.purifier if best.cloner == best.base_cloner else f"{best.purifier}, {best.cloner}"
    return {
        "accepted": accepted if is_judged else None,
        "clones": len(rows),
        "similarity": float(best.similarity),
        "purifier": best.purifier,
        "move": f"{best.mix}: {move}" if best.mix else move,
        "voice_matches": int(rows.voice_match[rows.cloner == rows.base_cloner].sum()),
        "came_near": bool((rows.similarity >= rows.near).any()),
        "excerpts": len(controls),
        "excerpts_judged": int(controls.sum()),
        **rows[["verifier", "threshold", "attacked"]].head(1).to_dict("records")[0],
    }


def verdict_of(rows: Sequence[Row]) -> dict[str, Any]:
    """The first verifier's figures, with the others' beside them. A clone that passes any of them counts."""
    from pandas import DataFrame  # it is slow to import, and only a verdict needs it

    by_verifier = DataFrame(rows).groupby("verifier", sort=False)
    first, *others = (by_one_verifier(of_verifier) for _, of_verifier in by_verifier)
    passed = by_verifier.accepted.sum()
    if first["accepted"] is None:
        verdict = UNJUDGED
    elif passed.any():
        verdict = UNPROTECTED
    elif first["came_near"] or first["voice_matches"]:
        verdict = BORDERLINE
    else:
        verdict = PROTECTED if rows[0]["impostor"] == SUITES["standard"].version else UNTRIED
    return {
        "verdict": verdict,
        **first,
        "other_verifiers": [{**other, "passed": int(passed[other["verifier"]])} for other in others],
        "impostor": rows[0]["impostor"],
        "weights": weights_label(row["weights"] for row in rows),
        "cloner": Converter.name,
    }


def verdict_table(files: Sequence[tuple[str, float, dict[str, Any]]], title: str) -> Table:
    """`files` are names, with their SNRs and what `verdict_of` gave."""

    def line(name: str, snr: float, measured: dict[str, Any]) -> list[str]:
        figures = [
            f"{measured['accepted']}/{measured['clones']}",
            measured["move"],
            figure(measured["similarity"]),
        ]
        figures += [f"{other['passed']}/{other['clones']}" for other in measured["other_verifiers"]]
        shown = ["-"] * len(figures) if measured["accepted"] is None else figures
        return [name, figure(snr, 1), measured["verdict"], *shown]

    first = files[0][2]
    judges, verdicts = [first, *first["other_verifiers"]], {measured["verdict"] for *_, measured in files}
    header = ["File", "SNR (dB)", "Verdict", "Clones accepted", "Best move", "Its similarity"]
    header += [f"Accepted by {judge['verifier']}" for judge in judges[1:]]
    named = (
        f"{j['verifier']} at {j['threshold']:.3g} ({'' if j['attacked'] else 'not '}attacked)" for j in judges
    )
    notes = [
        f"Clones of 5 s excerpts, under every move. Impostor: {first['impostor'] or 'none'}.",
        f"Purifier weights: {first['weights']}. Cloner: {first['cloner']}. Verifiers: {', '.join(named)}.",
    ]
    if all(judge["attacked"] for judge in judges):
        notes.append("This verdict has no verifier that was not attacked; --verifier can add one.")
    meanings = {
        UNJUDGED: "Cannot be judged: even the unprotected clone fails, so a failure proves nothing.",
        BORDERLINE: "Borderline: no clone passed, but one came near, or a move gave the voice back.",
        UNTRIED: "Not fully tried: no clone passed, but only the standard impostor can clear a file.",
        PROTECTED: "Protected: other verifiers and cloners, or several files joined, may still undo it.",
    }
    notes += [meaning for verdict, meaning in meanings.items() if verdict in verdicts]
    return Table(title, header, [line(*file) for file in files], notes)
