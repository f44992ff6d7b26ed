"""Which bases a file that is being saved depends on, and making sure that it can find them."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..core.tensors import Model, Tensor
from . import bases, models, places, safetensors
from .atomic import PathLike, replacing
from .errors import CheckpointError


class Needs:
    """The bases of these tensors, for the file at `path`. The user may have named one as `base`."""

    def __init__(self, path: PathLike, tensors: Iterable[Tensor], base: PathLike | None) -> None:
        self._path = path
        # A vector of zeros may have been found in a model that is otherwise not needed.
        tensors = sorted(tensors, key=lambda tensor: -tensor.size)
        named: list[Model] = []
        for tensor in tensors:
            if tensor.model.origin and not any(
                model is tensor.model or model.find(tensor.digest, tensor.shape) for model in named
            ):
                named.append(tensor.model)
        self._nameless = list(dict.fromkeys(t.model for t in tensors if t.model.origin is None))
        self._origins = [model.origin for model in named if model.origin]
        self._finder = None if base is None else bases.Finder(base)
        if base is not None:
            if not tensors:
                raise ValueError("base= says where a net's base is, and this net is on none")
            self._origins = [models.resolve(base)]
        elif self._nameless:
            self._origins.insert(0, self._home())

    def has(self, tensor: Tensor) -> bool:
        """Whether a reader of the saved file will find this tensor in its base."""
        if self._finder is None:
            return True
        found = self._finder.get(tensor.digest, tensor.shape)
        if found is not None and found.model is not tensor.model:
            tensor.model.twin = found.model
        return found is not None

    def header(self) -> dict[str, Any]:
        first, *others = (p.plain() for o in self._origins for p in places.of(o, self._path))
        return {**first, "others": others} if others else first

    def write_own_values(self) -> None:
        """Write the values of `base=True` beside the file, once: their own file is temporary."""
        if self._finder is not None or not self._nameless:
            return
        home, tensors = self._home(), self._own_tensors()
        twin = _holding(home, tensors.values()) if os.path.exists(home) else None
        if twin is None:
            with replacing(home) as file:
                contents = {name: models.contents(tensor) for name, tensor in tensors.items()}
                safetensors.write(file, contents, safetensors.PLAIN)
            twin = _holding(home, tensors.values())
        for model in self._nameless:
            model.twin = twin

    def _own_tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for number, model in enumerate(self._nameless):
            for name, tensor in model.tensors.items():
                # Parts of a net that were converted apart may use the same names.
                tensors[f"{name}.{number}" if name in tensors else name] = tensor
        return tensors

    def _home(self) -> Path:
        """The path for the values of `base=True`. It has their hash, so one base has one file."""
        digests = sorted({tensor.digest for tensor in self._own_tensors().values()})
        name = bases.OWN_VALUES.format(hashlib.sha256(b"".join(digests)).hexdigest()[:12])
        return places.folders_of(self._path)[0] / name


def _holding(path: Path, tensors: Iterable[Tensor]) -> Model | None:
    """The model at this path, if it is whole and has all these."""
    finder = bases.Finder(path)
    try:
        for tensor in tensors:
            finder(tensor.digest, tensor.shape)
    except CheckpointError:
        return None
    return finder.models[0]
