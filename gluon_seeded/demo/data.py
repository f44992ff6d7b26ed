"""The demo's data: scikit-learn's digits, or a folder of MNIST-format IDX files."""

from __future__ import annotations

import gzip
import math
import re
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_CLASSES = 10_000


class DataError(Exception):
    """Data that cannot be used. The message is one line."""


class Split(NamedTuple):
    images: np.ndarray
    """float32, one flat image in each row, with values up to 1."""
    labels: np.ndarray


def load_digits() -> tuple[Split, Split]:
    """The 8x8 digits that scikit-learn bundles, with a fixed quarter held out for testing."""
    try:
        from sklearn import datasets
    except ImportError:
        raise DataError(
            'the digits need scikit-learn: pip install ".[demo]", or use --data'
        ) from None
    images, labels = datasets.load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    train, test = np.split(order, [len(order) * 3 // 4])
    images = images.astype(np.float32) / 16
    return Split(images[train], labels[train]), Split(images[test], labels[test])


def load_idx_folder(folder: Path) -> tuple[Split, Split]:
    """The training and test sets of a folder with MNIST's four files, gzipped or not."""
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder")
    # torchvision downloads to MNIST/raw, under the folder that it is given.
    inner = [path for path in (folder / "MNIST" / "raw", folder / "raw") if path.is_dir()]
    if inner and not any(folder.glob("*[uU][bB][yY][tT][eE]*")):
        folder = inner[0]
    (train, train_labels), (test, test_labels) = (_pair(folder, p) for p in ("train", "t10k|test"))
    if train.shape[1:] != test.shape[1:]:
        raise DataError(
            f"{folder}: training images are {train.shape[1:]}, test ones {test.shape[1:]}"
        )
    scale = np.float32(max(float(train.max()), -float(train.min())) or 1)
    return (
        Split(train.reshape(len(train), -1).astype(np.float32) / scale, train_labels),
        Split(test.reshape(len(test), -1).astype(np.float32) / scale, test_labels),
    )


def _pair(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    image_file, label_file = _find(folder, part, "images", 3), _find(folder, part, "labels", 1)
    images, labels = _read(image_file, 3), _read(label_file, 1)
    if len(images) != len(labels):
        raise DataError(
            f"{image_file} has {len(images)} images, but {label_file.name} has {len(labels)} labels"
        )
    if labels.dtype.kind == "f" or labels.min() < 0 or labels.max() >= _MAX_CLASSES:
        raise DataError(f"{label_file}: labels must be whole numbers from 0 to {_MAX_CLASSES - 1}")
    return images, labels.astype(np.int64)


def _find(folder: Path, part: str, kind: str, ndim: int) -> Path:
    name = re.compile(rf"((?:[^.]+[-_])?)(?:{part})[-_]{kind}[-._]idx{ndim}[-._]ubyte(\.gz)?", re.I)
    # Some archives unpack each file into a folder of the same name.
    paths = sorted(folder.glob("*")) + sorted(folder.glob("*ubyte/*"))
    found = {
        path: match[1] for path in paths if path.is_file() and (match := name.fullmatch(path.name))
    }
    if not found:
        raise DataError(f"{folder} has no {part.split('|')[0]}-{kind}-idx{ndim}-ubyte[.gz]")
    if len(set(found.values())) > 1:
        raise DataError(f"{folder} holds several data sets: {', '.join(p.name for p in found)}")
    return next(iter(found))


def _read(path: Path, ndim: int) -> np.ndarray:
    try:
        data = path.read_bytes()
        # By content, since browsers unzip a file and keep its name.
        data = gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} is cut short or cannot be read: {error}") from None
    start = 4 + 4 * ndim
    if len(data) < start:
        raise DataError(f"{path} is cut short: it has only {len(data)} bytes")
    if data[:2] != b"\0\0" or data[2] not in _TYPES or data[3] != ndim:
        raise DataError(f"{path} is not an IDX file of {'images' if ndim == 3 else 'labels'}")
    shape, dtype = struct.unpack_from(f">{ndim}I", data, 4), np.dtype(_TYPES[data[2]])
    expected = start + math.prod(shape) * dtype.itemsize
    if len(data) != expected:
        fault = "cut short" if len(data) < expected else "too long"
        raise DataError(f"{path} is {fault}: it has {len(data)} bytes, and should have {expected}")
    values = np.frombuffer(data, dtype, offset=start)
    if not values.size or not np.isfinite(values).all():
        raise DataError(f"{path} holds no values, or some that are not finite")
    return values.reshape(shape)
