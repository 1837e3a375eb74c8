"""The options that run.py and measure.py share."""

import argparse

from hosts import USUAL_DELAY
from names import DTYPES, OPERATIONS, SETTINGS

from pytorch_mpi.bench.options import names_from, parse_samples, parse_sizes


def _microseconds(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, such as 500")
    return int(text)


def _factor(text: str) -> float:
    if not (text.replace(".", "", 1).isdecimal() and float(text) >= 1):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 up, such as 2.5")
    return float(text)


def parser_for(
    description: str | None, *parents: argparse.ArgumentParser
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, parents=parents, allow_abbrev=False)
    parser.add_argument(
        "sizes",
        nargs="*",
        type=parse_sizes,
        metavar="BYTES",
        help="time the collectives at these sizes, and nothing else",
    )
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument(
        "--samples", type=parse_samples, default=15, help="for each figure (default: %(default)s)"
    )
    parser.add_argument(
        "--queue", choices=("128kb", "1mb", "4mb"), default="128kb", help="of a switch's port"
    )
    parser.add_argument(
        "--delay",
        type=_microseconds,
        default=USUAL_DELAY,
        metavar="MICROSECONDS",
        help="from host to host, on a gigabit link; slower ones have more (default: %(default)s)",
    )
    parser.add_argument(
        "--codec",
        type=_factor,
        default=1,
        metavar="FACTOR",
        help="make the codec so many times as slow, as on a board's core",
    )
    parser.add_argument(
        "--congestion",
        choices=("cubic", "bbr", "reno"),
        help="TCP's congestion control, of which boards have CUBIC (default: this kernel's)",
    )
    for option, choices in (("--settings", tuple(SETTINGS)), ("--operations", OPERATIONS)):
        parser.add_argument(
            option,
            type=names_from(choices),
            metavar="LIST",
            help=f"only some of {', '.join(choices)}",
        )
    return parser
