"""`python -m gluon_seeded inspect FILE`, which works without MXNet."""

from __future__ import annotations

import argparse
import sys

from . import reader
from .codec import CheckpointError


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m gluon_seeded")
    commands = parser.add_subparsers(dest="command", required=True)
    inspect = commands.add_parser("inspect", help="check a saved file, and list what it holds")
    inspect.add_argument("file", help="a checkpoint, a .params file or a trainer's states")
    try:
        print(reader.inspect(parser.parse_args(argv).file))
    except CheckpointError as error:
        sys.exit(f"CheckpointError: {error}")


if __name__ == "__main__":
    main()
