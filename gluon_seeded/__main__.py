"""`python -m gluon_seeded inspect` and `merge`, which work without MXNet."""

from __future__ import annotations

import argparse
import sys

from .files import merging, reader


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m gluon_seeded")
    commands = parser.add_subparsers(dest="command", required=True)
    inspect = commands.add_parser("inspect", help="check a saved file, and list what it holds")
    inspect.add_argument("file", help="a checkpoint, a .params file or a trainer's states")
    merge = commands.add_parser("merge", help="write a checkpoint out as a plain model")
    merge.add_argument("file", help="a checkpoint")
    merge.add_argument("out", help="the .params or .safetensors file, or the folder, to write")
    merge.add_argument("--dtype", choices=merging.TYPE_NAMES, help="of the merged weights")
    for command in (inspect, merge):
        command.add_argument("--base", help="where a fine-tune's base is")
    args = parser.parse_args(argv)
    try:
        if args.command == "merge":
            merging.merge(args.file, args.out, base=args.base, dtype=args.dtype)
        else:
            print(reader.inspect(args.file, args.base))
    except (ValueError, OSError, RuntimeError) as error:
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
