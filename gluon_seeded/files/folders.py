"""A merged model as a folder like its base's: the same shards, and its configuration files."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from ..core import dtypes
from . import atomic, bases, configuration, models, safetensors
from .atomic import PathLike
from .configuration import Configuration
from .models import FileModel
from .params import Contents

_DEFAULT = "model.safetensors"
# Only known names are copied: a base may lie in a working folder, among its user's private files.
_TOKENIZER = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|normalizer|tekken)\.json"
    r"|.*vocab\.(json|txt)|merges\.txt|bpe\.codes|chat_template\.(json|jinja)"
    r"|(tokenizer|spiece|spm|sentencepiece.*)\.model|.*\.(tiktoken|spm)"
)
_OTHERS = re.compile(
    r"((generation|processor|(video_)?preprocessor)_)?config\.json|.*-symbol\.json"
    r"|(modeling|configuration|tokenization|processing)_\w+\.py|(LICEN[CS]E|NOTICE)(\.txt|\.md)?"
)


def write_plain(out: PathLike, tensors: Mapping[str, Contents]) -> None:
    """For a model that follows no base."""
    former = _former_files(Path(out), _DEFAULT)
    for name in former:
        bases.refuse_overwriting(Path(out, name))
    with atomic.filling(out, _DEFAULT, former) as create, create(_DEFAULT) as file:
        safetensors.write(file, tensors, safetensors.PLAIN)


def write(out: PathLike, model: FileModel, tuned: Mapping[str, Contents]) -> None:
    """Write a base with the `tuned` tensors in the place of its own."""
    folder, stale = Path(out), []
    source = None if model.origin is None or bases.is_own(model) else model.origin.parent
    if source is not None and folder.exists() and folder.samefile(source):
        raise ValueError(f"'{os.fspath(out)}' holds the base, and is never written")
    copies, texts = _companions(source), {}
    if configuration.NAME in copies:
        config = Configuration(copies.pop(configuration.NAME), model.tensors, tuned)
        texts[configuration.NAME], stale = config.text(), config.stale
        if config.has_new_tokens and any(map(_TOKENIZER.fullmatch, _names_in(folder))):
            # The user has saved a tokenizer there already, and the base's lacks the new tokens.
            copies = {name: path for name, path in copies.items() if _OTHERS.fullmatch(name)}
    keys = [key for key in {**model.tensors, **tuned} if key not in stale]
    entry, homes = _entry(model), _homes(model, keys)
    if homes:
        texts[entry] = _index(model, tuned, homes)
    shards: dict[str, list[str]] = {}
    for key in keys:
        shards.setdefault(homes.get(key, entry), []).append(key)
    former = _former_files(folder, entry)
    for name in {*former, *shards, *texts}:
        bases.refuse_overwriting(folder / name)
    with atomic.filling(out, entry, former) as create:
        for name, own in shards.items():
            with create(name) as file:
                model.write(file, own, tuned)
        for name, path in copies.items():
            with create(name) as file, open(path, "rb") as original:
                shutil.copyfileobj(original, file)
        for name, text in texts.items():
            with create(name) as file:
                file.write(text)


def _names_in(folder: Path | None) -> list[str]:
    return sorted(os.listdir(folder)) if folder is not None and folder.is_dir() else []


def _companions(source: Path | None) -> dict[str, Path]:
    names = (n for n in _names_in(source) if _TOKENIZER.fullmatch(n) or _OTHERS.fullmatch(n))
    return {name: source / name for name in names if source and (source / name).is_file()}


def _entry(model: FileModel) -> str:
    """The file that a loader opens first. Most look for a single one under one name only."""
    name = model.origin.name if model.origin else _DEFAULT
    return name if len(model.files) > 1 or model.layout or name.endswith(_DEFAULT) else _DEFAULT


def _homes(model: FileModel, keys: list[str]) -> dict[str, str]:
    """Each tensor's shard, if the base has shards. New ones join the last."""
    if model.origin is None or len(model.files) == 1:
        return {}
    folder = model.origin.parent
    held = {k: Path(t.file.name).relative_to(folder).as_posix() for k, t in model.tensors.items()}
    return {key: held.get(key) or max(held.values()) for key in keys}


def _index(model: FileModel, tuned: Mapping[str, Contents], homes: dict[str, str]) -> bytes:
    parts = [tuned.get(key) or models.contents(model.tensors[key]) for key in homes]
    total = sum(part.size * dtypes.bits(part.dtype) // 8 for part in parts)
    index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(homes.items()))}
    return json.dumps(index, indent=2).encode() + b"\n"


def _former_files(folder: Path, entry: str) -> list[str]:
    """Those of an earlier model of this name, which a loader might take for the new one."""
    stem = re.escape(entry.removesuffix(models.INDEX).removesuffix(safetensors.SUFFIX))
    pattern = re.compile(stem + r"(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
    return [name for name in _names_in(folder) if pattern.fullmatch(name)]
