"""Teach GluonCV's SSD two new classes. Its backbone is a SymbolBlock, and its head is replaced."""

from __future__ import annotations

import numpy as np
from common import report, start
from tqdm import trange

import gluon_seeded as gs

import gluoncv
import mxnet as mx
from gluoncv.model_zoo.ssd.target import SSDTargetGenerator
from mxnet import autograd, gluon, nd

BATCH, SIZE, CLASSES = 16, 128, ["square", "disc"]


def pictures(count: int) -> tuple[nd.NDArray, nd.NDArray, nd.NDArray]:
    """Noisy images with one shape each, and those shapes' boxes and classes."""
    images = np.random.normal(0, 0.3, (count, 3, SIZE, SIZE))
    labels, radii = np.random.randint(2, size=count), np.random.uniform(16, 40, (count, 1))
    centres = np.random.uniform(radii, SIZE - radii, (count, 2))
    for image, label, radius, (x, y) in zip(images, labels, radii, centres):
        across, down = abs(np.arange(SIZE) - x), abs(np.arange(SIZE) - y)[:, None]
        inside = (np.hypot if label else np.maximum)(across, down) < radius
        image += np.random.uniform(0.5, 2, (3, 1, 1)) * inside
    boxes = np.hstack([centres - radii, centres + radii])
    return nd.array(images), nd.array(boxes[:, None]), nd.array(labels.reshape(-1, 1, 1))


def precision(net: gluon.Block, images: nd.NDArray, boxes: nd.NDArray, labels: nd.NDArray) -> float:
    metric = gluoncv.utils.metrics.VOCMApMetric(class_names=CLASSES)
    found_labels, scores, found_boxes = net(images)
    metric.update(found_boxes, found_labels, scores, boxes, labels)
    return metric.get()[1][-1]


def main() -> None:
    args, test = start(__doc__, steps=150, budget=0.2), pictures(100)
    net = gluoncv.model_zoo.get_model("ssd_300_mobilenet0.25_voc", pretrained_base=False)
    if args.seeded:
        gs.convert(net, args.budget)
    net.initialize(mx.init.Uniform(0.05))
    net(test[0][:1])  # reset_class reads the old head's shapes
    net.reset_class(CLASSES)
    if args.seeded:
        gs.convert(net, args.budget)  # for the new head
    untrained = precision(net, *test)

    with gs.override_trainer(recipe=gs.Recipe(args.steps)):  # a stock net is unaffected
        trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 1e-3})
    targets_of = SSDTargetGenerator(negative_mining_ratio=-1)
    loss_of = gluoncv.loss.SSDMultiBoxLoss()
    for _ in trange(args.steps, desc="SSD"):
        images, boxes, labels = pictures(BATCH)
        with autograd.record():
            scores, offsets, anchors = net(images)
            with autograd.pause():
                each = [
                    targets_of(anchors, None, boxes[n : n + 1], labels[n : n + 1])
                    for n in range(BATCH)
                ]
                classes, shifts, _ = (nd.concat(*parts, dim=0) for parts in zip(*each))
            losses, *_ = loss_of(scores, offsets, classes, shifts)
        autograd.backward(losses)
        trainer.step(1)
    report("mean average precision", precision(net, *test), "untrained", untrained, net)


if __name__ == "__main__":
    main()
