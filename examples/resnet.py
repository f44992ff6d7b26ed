"""Give timm's ImageNet ResNet-18 a new head, and fine-tune it on scikit-learn's digits."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from common import download
from tqdm import trange

import gluon_seeded as gs
from gluon_seeded.demo.data import Split, load_digits
from gluon_seeded.demo.training import accuracy, batches, fit

from mxnet import gluon, nd

BATCH, SIZE = 32, 64
PARTS = {"body.0": "conv1", "body.1": "bn1", "body.3": "conv2", "body.4": "bn2"}


def published_name(name: str) -> str:
    """From the names of Gluon's ResNet v1, which is the same net, to timm's."""
    name = re.sub(r"^features\.([4-7])", lambda stage: f"layer{int(stage[1]) - 3}", name)
    others = {"features.0": "conv1", "features.1": "bn1", "output": "fc"}
    for ours, theirs in {**PARTS, **others, "gamma": "weight", "beta": "bias"}.items():
        name = name.replace(ours, theirs)
    return name


def load(folder: Path, budget: float, classes: int | None = None) -> gluon.Block:
    """With `classes`, the head is new."""
    net = gluon.model_zoo.vision.resnet18_v1(classes=classes or 1000)
    new = [net.output] if classes else []
    return gs.convert(net, budget, base=folder, rename=published_name, new=new)


def as_images(data: Split) -> Split:
    small = nd.array(data.images).reshape(-1, 1, 8, 8)
    large = nd.contrib.BilinearResize2D(small, height=SIZE, width=SIZE).tile((1, 3, 1, 1))
    return Split(((large - 0.45) / 0.225).asnumpy(), data.labels)  # as ImageNet was standardized


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="timm/resnet18.a1_in1k", help="a folder, or a name on Hugging Face")
    add("--budget", type=float, default=0.02, help="the share of the values that is trained")
    add("--steps", type=int, default=120)
    add("--out", type=Path, default=Path("resnet.ckpt"))
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    train, test = map(as_images, load_digits())
    net = load(download(args.model), args.budget, classes=10)
    recipe = gs.Recipe(args.steps)
    trainer = gs.Trainer(net.collect_params(), "adam", {"learning_rate": 0.01}, recipe=recipe)
    stream = (batch for _, batch in zip(trange(args.steps), batches(train, BATCH, args.steps, 0)))
    fit(net, trainer, stream)
    gs.save_checkpoint(args.out, net, bits=6)
    print(f"test accuracy: {accuracy(net, test):.1%}")
    print(f"{args.out}: {args.out.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
