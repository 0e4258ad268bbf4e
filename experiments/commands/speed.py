"""Time a gradient step beside the published method's loop."""

from argparse import ArgumentParser, Namespace

from robust.experiments.options import add_runtime, add_weights, count


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--eot", type=count, nargs="+", default=[15], help="draws in each step (default: 15)")
    parser.add_argument(
        "--seconds", type=float, nargs="+", default=[5.0], help="the clip's length (default: 5)"
    )
    parser.add_argument("--repeats", type=count, default=7, help="steps to take the median of (default: 7)")
    add_weights(parser)
    add_runtime(parser)


def run(options: Namespace) -> None:
    from robust.audio import check_duration
    from robust.experiments.timing import print_timings

    for seconds in options.seconds:
        check_duration(seconds, "--seconds")
    print_timings(
        options.weights, options.device, options.seconds, options.eot, options.repeats, options.seed
    )
