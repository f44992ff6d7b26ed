"""The progress bar of the demo and the examples."""

from __future__ import annotations

import sys


def progress(name: str, steps: int, step: int) -> None:
    """Show on stderr that `step` of `steps` are done. Call it after each step, counting from 1."""
    # A log file gets a few lines, and a terminal one line that is redrawn.
    redraws = 100 if sys.stderr.isatty() else 4
    if step * redraws // steps > (step - 1) * redraws // steps:
        bar = "#" * (30 * step // steps)
        end = "\r" if sys.stderr.isatty() and step < steps else "\n"
        print(f"{name:8}[{bar:30}] {step / steps:4.0%}", end=end, file=sys.stderr, flush=True)
