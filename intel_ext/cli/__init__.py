"""The `intel-ext` command."""

import argparse
import sys
from collections.abc import Sequence

from .._version import __version__
from . import bench, check, info, run
from .models import ModelError
from .placement import LaunchError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="intel-ext", description="Fast PyTorch models on CPUs.")
    parser.add_argument("--version", action="version", version=f"intel-ext {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in (("info", info), ("check", check), ("bench", bench), ("run", run)):
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        if command is not run:
            subparser.add_argument("--json", action="store_true", help="print the result as JSON")
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)

    words = list(sys.argv[1:] if arguments is None else arguments) or ["info"]
    if words[0] == "run":
        options = run.parse(commands.choices["run"], words[1:])
    else:
        options = parser.parse_args(words)
    try:
        return options.run(options) or 0
    except (ModelError, LaunchError) as error:
        print(f"intel-ext: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
