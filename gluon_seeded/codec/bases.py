"""Opening a pretrained model as a base, and finding a base's tensors again by their content."""

from __future__ import annotations

import gc
import itertools
import json
import os
import stat
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Callable

import numpy as np

from ..core import Matrix
from ..core.stored import KINDS, File, Stored, Tensor
from . import container, params, safetensors
from .container import PathLike
from .errors import CheckpointError, require

_MAX_INDEX = 100_000_000
_in_use: weakref.WeakSet[Tensor] = weakref.WeakSet()


def open_base(path: PathLike) -> dict[str, Tensor]:
    """The tensors of a `.params` or safetensors file, an index of shards, or a folder with one."""
    tensors = _open_base(Path(os.path.abspath(os.path.expanduser(path))))
    for tensor in tensors.values():
        tensor.siblings = tensors
    return tensors


def _open_base(path: Path) -> dict[str, Tensor]:
    with container.blaming(path):
        if path.is_dir():
            files = [p for p in path.iterdir() if p.name[0] != "."]
            found = [p for p in files if p.name.endswith(".safetensors.index.json")]
            found = found or [p for p in files if p.suffix in (".safetensors", ".params")]
            require(len(found) == 1, f"it is a folder with {len(found)} model files; name one")
            path = found[0]
        if path.suffix.lower() != ".json":
            return _open(path, path)
        require(
            _is_file(path) and path.stat().st_size <= _MAX_INDEX, "it is not an index of shards"
        )
        homes = json.loads(path.read_bytes()).get("weight_map")
        require(homes, "it has no weight_map, so it is not an index of shards")
        for home in homes.values():
            require(Path(home).name == home, f"its shard '{home}' is not in the same folder")
    shards = {}
    for home in dict.fromkeys(homes.values()):
        with container.blaming(path.parent / home):
            shards[home] = _open(path.parent / home, path)
            for name in (name for name in homes if homes[name] == home):
                require(name in shards[home], f"it has no '{name}', though its index says so")
    return {name: shards[home][name] for name, home in homes.items()}


def _is_file(path: Path) -> bool:
    return stat.S_ISREG(path.stat().st_mode)


def _open(path: Path, origin: Path) -> dict[str, Tensor]:
    require(_is_file(path), "it is not a regular file")
    handle = open(path, "rb")  # noqa: SIM115 (closed with the File)
    file = File(handle, str(path), str(origin))
    require(
        handle.peek(8)[:8] != container.MAGIC,
        "it is a checkpoint; convert on its base, then load it",
    )
    places = params.locate(handle) if is_params(file) else safetensors.locate(handle)
    return {
        name: Tensor(file, name, *p) for name, p in places.items() if isinstance(p, params.Place)
    }


def is_params(file: File) -> bool:
    return os.pread(file.handle.fileno(), len(params.MAGIC), 0) == params.MAGIC


def spill(arrays: Iterable[tuple[str, np.ndarray]]) -> dict[str, Tensor]:
    """Tensors with these values, in a temporary file that has no name."""
    file, tensors = File(tempfile.TemporaryFile(), "a temporary file", None), {}  # noqa: SIM115
    for name, array in arrays:
        tensors[name] = Tensor(file, name, array.dtype, array.shape, file.handle.tell())
        file.handle.write(np.ascontiguousarray(array).data)
    file.handle.flush()
    return tensors


def used(tensor: Tensor) -> Tensor:
    """Fix a tensor's identity now, and let files that name it find it."""
    tensor.digest  # noqa: B018 (it is computed on first use)
    _in_use.add(tensor)
    return tensor


class Finder:
    """Finds tensors by digest: at a `base` that the user names, or else in use or at a `guess`."""

    def __init__(self, base: PathLike | None = None, guesses: Iterable[Any] = ()) -> None:
        self._is_named = base is not None
        self._paths = [base] if base is not None else [path for path in guesses if path]
        self._opened: dict[PathLike, dict[str, Tensor]] = {}
        self._found: Tensor | None = None
        self._in_use: dict[bytes, list[Tensor]] | None = None

    @classmethod
    def for_file(cls, path: PathLike, content: Mapping[str, Any], base: PathLike | None) -> Finder:
        """A checkpoint's base is where it was when that was saved, or beside it."""
        saved = content.get("base", {}).get("path")
        return cls(base, [saved, saved and Path(path).parent / Path(saved).name])

    def tensors(self) -> dict[str, Tensor]:
        """All of the base: the one in which the last digest was found."""
        if self._found is not None and self._found.siblings:
            return self._found.siblings
        return next(self._bases())

    def __call__(self, digest: bytes, shape: tuple[int, ...]) -> Tensor:
        for tensor in self._candidates(digest):
            # A table may have been given more rows.
            is_alike = tensor.dtype in KINDS and tensor.shape[1:] == shape[1:]
            if is_alike and tensor.digest == digest and tensor.is_intact():
                self._found = tensor
                return used(tensor)
        raise CheckpointError("it is a fine-tune of another base")

    def _candidates(self, digest: bytes) -> Iterator[Tensor]:
        """Those in use, then the others of their bases, and only then what must be opened."""
        if self._in_use is None:
            self._in_use = {}
            tensors = [] if self._is_named else list(_in_use)
            for tensor in sorted(tensors, key=lambda t: t.file.origin not in self._paths):
                self._in_use.setdefault(tensor.digest, []).append(tensor)
        yield from self._in_use.get(digest, [])
        held = itertools.chain.from_iterable(self._in_use.values())
        near = {id(t.siblings): t.siblings for t in held if t.file.origin in self._paths}
        for base in itertools.chain(near.values(), self._bases()):
            yield from base.values()

    def _bases(self) -> Iterator[dict[str, Tensor]]:
        paths = [path for path in self._paths if self._is_named or os.path.exists(path)]
        where = f", which is no longer at '{self._paths[0]}'" if self._paths else ""
        remedy = "give its path as base= to convert, load_checkpoint, read or merge"
        require(paths, f"it is a fine-tune of a base{where}; {remedy}")
        for path in paths:
            if path not in self._opened:
                self._opened[path] = open_base(path)
            yield self._opened[path]


class Own:
    """Finds only the tensor that a weight is on, or if it is on none, whatever `other` does."""

    def __init__(self, w: Matrix | None, other: Finder) -> None:
        self._tensor, self._other = tensor_of(w), other

    def __call__(self, digest: bytes, shape: tuple[int, ...]) -> Tensor:
        if self._tensor is None:
            return self._other(digest, shape)
        require(
            self._tensor.digest == digest,
            f"it is a fine-tune of another base than '{self._tensor.file.name}'",
        )
        return self._tensor


def tensor_of(value: Any) -> Tensor | None:
    return (
        value.base.tensor if isinstance(value, Matrix) and isinstance(value.base, Stored) else None
    )


def reference(w: Matrix) -> Any:
    """How a pickle names a weight's base, in built-in and NumPy types."""
    tensor = tensor_of(w)
    return tensor and (tensor.file.origin or (tensor.values(), tensor.name))


def follow(named: Any) -> Callable[[bytes, tuple[int, ...]], Tensor]:
    """Finds the base that `reference` named."""
    if not isinstance(named, tuple):
        return Finder(guesses=[named])
    values, name = named  # of a base that has no file
    return lambda *_: used(spill([(name, values)])[name])


def refuse_overwriting(path: PathLike) -> None:
    def is_a_base() -> bool:
        files, real = {tensor.file for tensor in list(_in_use)}, os.path.realpath(path)
        return any(
            f.is_at(path) or (f.origin and os.path.realpath(f.origin) == real) for f in files
        )

    def is_the_only_copy() -> bool:
        """Whether it holds the values of a net that was converted with `base=True`."""
        wanted = {(t.shape, t.digest) for t in list(_in_use) if t.file.origin is None}
        try:
            held = open_base(path).values() if wanted and os.path.isfile(path) else []
        except CheckpointError:
            return False
        shapes = {shape for shape, _ in wanted if len(shape) > 1}
        return any(t.shape in shapes and (t.shape, t.digest) in wanted for t in held)

    if is_a_base() or is_the_only_copy():
        gc.collect()  # a net that has been dropped may not have been freed yet
        if is_a_base() or is_the_only_copy():
            raise ValueError(f"'{os.fspath(path)}' is the base of a net, and is never written")
