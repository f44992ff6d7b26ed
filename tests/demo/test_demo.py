import gzip
import re
import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gluon_seeded.demo.__main__ import main
from gluon_seeded.demo.data import load_idx_folder

IMAGES = (np.arange(20 * 36) % 256).astype("u1").reshape(20, 6, 6)
LABELS = (np.arange(20) % 3).astype("u1")


def idx(array):
    return (
        bytes([0, 0, 8, array.ndim])
        + struct.pack(f">{array.ndim}I", *array.shape)
        + array.tobytes()
    )


def write(folder, name="{}-{}-idx{}-ubyte", pack=bytes):
    for part in ("train", "t10k"):
        for kind, array in (("images", IMAGES), ("labels", LABELS)):
            path = folder / name.format(part, kind, array.ndim)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pack(idx(array)))


def test_the_digits(capfd, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    main(["--width", "200", "--epochs", "10", "--budget", "0.1"])
    output = capfd.readouterr()
    seeded, stock = (
        re.search(rf"{name} +([\d.]+)% +([\d,]+) +(\d+) MB", output.out)
        for name in ("seeded", "stock")
    )
    assert float(seeded[1]) > 93 and float(stock[1]) > 93
    assert (seeded[2], stock[2]) == ("5,521", "55,210")
    assert 0 < int(seeded[3]) < 100 and "100%" in output.err


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("{}-{}-idx{}-ubyte", bytes),
        ("{}-{}.idx{}-ubyte", bytes),
        ("MNIST/raw/{}-{}-idx{}-ubyte", bytes),
        ("raw/{}-{}-idx{}-ubyte.gz", gzip.compress),
        ("{}-{}-idx{}-ubyte.gz", gzip.compress),
        ("{}-{}.idx{}-ubyte.gz", bytes),
        ("{}-{}-idx{}-ubyte", gzip.compress),
        ("emnist-digits-{}-{}-idx{}-ubyte.GZ", gzip.compress),
        ("{0}-{1}-idx{2}-ubyte/{0}-{1}.idx{2}-ubyte", bytes),
    ],
)
def test_idx_files_as_people_have_them(tmp_path, name, pack):
    write(tmp_path, name, pack)
    for split in load_idx_folder(tmp_path):
        assert_allclose(split.images, IMAGES.reshape(20, 36) / 255, rtol=1e-6)
        assert_array_equal(split.labels, LABELS)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("train-labels-idx1-ubyte", None, "no train-labels"),
        ("train-labels-idx1-ubyte", b"", "cut short"),
        ("train-labels-idx1-ubyte", idx(LABELS[:7]), "20 images, but .* 7 labels"),
        ("train-labels-idx1-ubyte", idx(IMAGES), "not an IDX file of labels"),
        ("t10k-images-idx3-ubyte", idx(IMAGES)[:-1], "t10k-images.* cut short"),
        ("t10k-images-idx3-ubyte", gzip.compress(idx(IMAGES))[:-20], "t10k-images.* cut short"),
        ("t10k-images-idx3-ubyte", idx(IMAGES[:, :5]), r"\(6, 6\), test ones \(5, 6\)"),
        ("t10k-images-idx3-ubyte", b"<html>404 Not Found</html>", "not an IDX file"),
        ("fashion-t10k-images-idx3-ubyte", idx(IMAGES), "several data sets"),
    ],
    ids=range(9),
)
def test_a_bad_file_gets_one_line(tmp_path, name, content, cause):
    write(tmp_path)
    (tmp_path / name).unlink() if content is None else (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=cause) as exit:
        main(["--data", str(tmp_path)])
    assert "\n" not in str(exit.value)
