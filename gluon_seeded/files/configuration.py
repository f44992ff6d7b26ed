"""Keeping Hugging Face's config.json true of a merged model."""

from __future__ import annotations

import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..core import dtypes
from ..core.tensors import Tensor
from . import container
from .errors import require
from .params import Contents

NAME = "config.json"
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$")
_TABLE = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|word_embeddings|shared)\.weight$")
_CLASSIFIER = re.compile(r"(^|\.)(classifier|score|fc|head)\.")
_POSITIONS = re.compile(r"(^|[._])(wpe|pos)")


class Configuration:
    """A base's config.json, brought in line with the `tuned` tensors that replace some of `old`.

    Tied names have one object in `tuned`.
    """

    def __init__(self, path: Path, old: Mapping[str, Tensor], tuned: Mapping[str, Contents]):
        with container.blaming(path):
            self._fields = json.loads(path.read_bytes())
            require(isinstance(self._fields, dict), "it is not a JSON object")
        self._old, self._tuned = old, tuned
        self.stale = self._set_tie()
        """The base's tensors that the merged model must leave out."""
        resized = [key for key in tuned if key in old and old[key].shape != tuned[key].shape]
        labelled = self._set_labels([key for key in resized if _CLASSIFIER.search(key)])
        words = self._set_vocabulary([key for key in resized if key not in labelled])
        self.has_new_tokens = bool(words)
        self._set_type()
        for key in [key for key in resized if key not in (*labelled, *words)][:1]:
            warnings.warn(
                f"'{key}' is now {tuned[key].shape}, and was {old[key].shape}. "
                f"Say so in the merged {NAME} yourself.",
                stacklevel=4,
            )

    def text(self) -> bytes:
        return json.dumps(self._fields, indent=2).encode() + b"\n"

    def _set_type(self) -> None:
        """Loaders cast every tensor to this type, so it is that of most values."""
        sizes: Counter[str] = Counter()
        for contents in self._tuned.values():
            if dtypes.is_float(contents.dtype) and dtypes.bits(contents.dtype) >= 16:
                sizes[dtypes.name(contents.dtype)] += contents.size
        for section in _sections(self._fields) if sizes else ():
            for field in section.keys() & {"dtype", "torch_dtype"}:
                section[field] = sizes.most_common(1)[0][0]

    def _set_tie(self) -> list[str]:
        """A loader that ties the head to the table reads only one of the two tensors."""
        tables = [self._tuned[key] for key in self._tuned if _TABLE.search(key)]
        heads = [key for key in {**self._old, **self._tuned} if _HEAD.search(key)]
        if not tables or not heads:
            return []
        if heads[0] not in self._tuned:
            return heads if self._fields.get("tie_word_embeddings") else []
        if not any(self._tuned[heads[0]] is table for table in tables):
            if heads[0] not in self._old:  # so the tie may be a default that the file leaves out
                self._fields["tie_word_embeddings"] = False
            for section in _sections(self._fields):
                if "tie_word_embeddings" in section:
                    section["tie_word_embeddings"] = False
        return []

    def _set_labels(self, keys: list[str]) -> list[str]:
        """Returns those of these resized tensors that it has accounted for."""
        fields, counts = self._fields, {"num_labels", "num_classes"} & self._fields.keys()
        before = next((fields[name] for name in counts), len(fields.get("id2label") or ()))
        keys = [key for key in keys if self._old[key].shape[:1] == (before,)]
        if keys:
            count = self._tuned[keys[0]].shape[0]
            fields.update(dict.fromkeys(counts, count))
            if "id2label" in fields:  # a new head's classes have no names yet
                fields["id2label"] = {str(n): f"LABEL_{n}" for n in range(count)}
                fields["label2id"] = {f"LABEL_{n}": n for n in range(count)}
        return keys

    def _set_vocabulary(self, resized: list[str]) -> list[str]:
        """Returns those of these resized tensors that it has accounted for."""
        found = []
        for section in _sections(self._fields):
            size = section.get("vocab_size")
            fitting = [key for key, old in self._old.items() if old.shape[:1] == (size,)]
            grown = [key for key in fitting if key in resized and not _POSITIONS.search(key)]
            if not grown:
                continue
            rows = section["vocab_size"] = self._tuned[grown[0]].shape[0]
            for key in fitting:
                is_for_words = key in grown or _TABLE.search(key) or _HEAD.search(key)
                own = self._tuned.get(key, self._old[key]).shape[0]
                if is_for_words and own != rows and key not in self.stale:
                    raise ValueError(
                        f"'{grown[0]}' has {rows} rows and '{key}' has {own}, but {NAME} has one "
                        "vocab_size for both. Resize the other layer too."
                    )
            found += grown
        return found


def _sections(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The whole, and the configurations of its parts, such as `text_config`."""
    yield fields
    for name, part in fields.items():
        is_part = name.endswith("_config") and name != "quantization_config"
        if isinstance(part, dict) and (is_part or name in ("encoder", "decoder")):
            yield from _sections(part)
