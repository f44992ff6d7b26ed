"""Reading, writing and merging the files of docs/format.md. Nothing here knows MXNet."""

from .errors import CheckpointError

__all__ = ["CheckpointError"]
