"""Protect, purify, clone and verify: dSVA by EOT size and budget. A rerun skips finished cells."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from robust.experiments.options import (
    EPS_HELP,
    GRADIENT_HELP,
    add_method,
    add_purifier,
    add_runtime,
    check_decoys_are_used,
    count,
)


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--eot", type=count, nargs="+", default=[15], help="draws in each step (default: 15)")
    parser.add_argument("--eps", type=float, nargs="+", default=[0.01], help=f"{EPS_HELP} (default: 0.01)")
    parser.add_argument(
        "--gradient", nargs="+", default=["bpda", "exact"], help=f"{GRADIENT_HELP} (default: bpda exact)"
    )
    add_method(parser)
    parser.add_argument(
        "--data", type=Path, help="clean speech, a folder for each speaker (default: demo speech)"
    )
    parser.add_argument(
        "--per-speaker", type=count, metavar="N", help="protect only each speaker's N shortest clips"
    )
    parser.add_argument(
        "--draws", type=count, default=3, help="purifications scored for each clip (default: 3)"
    )
    parser.add_argument(
        "--out", type=Path, help="the run folder (default: under runs/, named by the settings)"
    )
    add_purifier(parser)
    add_runtime(parser)


def run(options: Namespace) -> None:
    from robust.adaptive.settings import Settings
    from robust.experiments.cells import plan
    from robust.experiments.folders import check_outside, claimed
    from robust.experiments.plots import save_plots
    from robust.experiments.run_folder import RunFolder
    from robust.experiments.sweep_setup import default_folder, prepare
    from robust.experiments.table import print_summary

    common = Settings(options.method, steps=options.steps, targeted=options.targeted, seed=options.seed)
    check_decoys_are_used(options.decoys, common.needs_decoy)
    cells = plan(common, options.gradient, options.eot, options.eps)
    sweep, identity = prepare(options, common)
    out = options.out or default_folder(identity)
    check_outside(out, [options.data, options.decoys])
    with claimed(out, identity):
        folder = RunFolder(out)
        sweep.run(cells, folder)
        summary = folder.write_tables()
        save_plots(summary, out)
    print_summary(summary)
    print(f"Tables, plots and audio are in {out}")
