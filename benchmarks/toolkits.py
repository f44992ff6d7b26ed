"""GluonCV's and GluonNLP's models: what is seeded, whether it is right, and the memory of training.

docs/toolkits.md says how to install the two. Nothing is downloaded.
"""

from __future__ import annotations

import argparse
import importlib
import math
import sys
import tempfile
import warnings
from typing import Any, Callable, NamedTuple, NoReturn

import numpy as np
from common import call, print_table, resident_mb, serve

import gluon_seeded as gs

import gluoncv
import mxnet as mx
from mxnet import autograd, gluon, nd

BUDGET = 0.05
STEPS = 2  # by then both sides have their optimizer's state, and the seeded one reselects


def pixels(*shape: int) -> list[nd.NDArray]:
    return [nd.array(np.random.default_rng(0).standard_normal(shape, np.float32))]


def ids(*shape: int) -> nd.NDArray:
    return nd.array(np.random.default_rng(0).integers(1000, size=shape))


def nlp() -> Any:
    """Only its own models need it installed."""
    return importlib.import_module("gluonnlp")


def vocabulary(size: int) -> Any:
    return nlp().Vocab(nlp().data.count_tokens(map(str, range(size - 4))))


class Model(NamedTuple):
    task: str
    shape: tuple[int, ...]
    build: Callable[[], gluon.Block] | None = None
    inputs: Callable[..., list[Any]] = pixels


def boxes(*shape: int) -> list[nd.NDArray]:
    return [*pixels(*shape), nd.array([[[50, 60, 400, 300]]]), nd.array([[[1]]])]


def targets(*shape: int) -> list[nd.NDArray]:
    """YOLO computes its own losses, from a box and five targets for each anchor."""
    batch, anchors = shape[0], 3 * sum((shape[2] // stride) ** 2 for stride in (8, 16, 32))
    box = nd.array([[[50, 60, 400, 300]]] * batch)
    return [*pixels(*shape), box, *(nd.ones((batch, anchors, n)) for n in (1, 2, 2, 2, 20))]


MODELS = {
    "resnet50_v1d": Model("Classification", (4, 3, 224, 224)),
    "se_resnext50_32x4d": Model("Classification", (4, 3, 224, 224)),
    "resnest26": Model("Classification", (4, 3, 224, 224)),
    "mobilenetv3_large": Model("Classification", (4, 3, 224, 224)),
    "densenet121": Model("Classification", (4, 3, 224, 224)),
    "inceptionv3": Model("Classification", (4, 3, 299, 299)),
    "hrnet_w18_small_v1_c": Model("Classification", (4, 3, 224, 224)),
    "ssd_512_resnet50_v1_voc": Model("Detection", (2, 3, 512, 512)),
    "yolo3_darknet53_voc": Model("Detection", (2, 3, 416, 416), inputs=targets),
    "center_net_resnet18_v1b_voc": Model("Detection", (2, 3, 512, 512)),
    "faster_rcnn_resnet50_v1b_voc": Model("Detection", (1, 3, 600, 800), inputs=boxes),
    "fcn_resnet50_voc": Model("Segmentation", (1, 3, 480, 480)),
    "deeplab_resnet50_ade": Model("Segmentation", (1, 3, 480, 480)),
    "fastscnn_citys": Model("Segmentation", (2, 3, 1024, 1024)),
    "simple_pose_resnet18_v1b": Model("Pose", (4, 3, 256, 192)),
    "mobile_pose_mobilenet1.0": Model("Pose", (4, 3, 256, 192)),
    "alpha_pose_resnet101_v1b_coco": Model("Pose", (2, 3, 320, 256)),
    "i3d_resnet50_v1_kinetics400": Model("Video", (1, 3, 32, 224, 224)),
    "slowfast_4x16_resnet50_kinetics400": Model("Video", (1, 3, 36, 224, 224)),
    "r2plus1d_resnet18_kinetics400": Model("Video", (1, 3, 16, 112, 112)),
    "awd_lstm_lm_1150": Model(
        "Text",
        (70, 4),
        lambda: nlp().model.train.AWDRNN("lstm", 33278),
        lambda *shape: [ids(*shape)],
    ),
    "bert_12_768_12": Model(
        "Text",
        (4, 128),
        lambda: nlp().model.get_model(
            "bert_12_768_12", vocab=vocabulary(30522), pretrained=False, use_decoder=False
        )[0],
        lambda *shape: [ids(*shape), nd.zeros(shape), nd.full(shape[0], shape[1])],
    ),
    "transformer_en_de_512": Model(
        "Text",
        (8, 32),
        lambda: transformer(vocabulary(36794)),
        lambda *shape: [ids(*shape), ids(*shape), *[nd.full(shape[0], shape[1])] * 2],
    ),
}


USUAL = [
    "se_resnext50_32x4d",
    "ssd_512_resnet50_v1_voc",
    "fcn_resnet50_voc",
    "simple_pose_resnet18_v1b",
    "bert_12_768_12",
]
"""One for each task but video, which is slow. All of them would take a quarter of an hour."""


def transformer(words: Any) -> gluon.Block:
    """What `get_model` builds, which insists on fetching its vocabulary."""
    parts = nlp().model.transformer.get_transformer_encoder_decoder(6, 8, dropout=0.1)
    return nlp().model.translation.NMTModel(
        words, words, *parts, embed_size=512, share_embed=True, tie_weights=True
    )


def refuse(url: str, *_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(f"A model ignored pretrained_base=False, and wanted {url}")


def build(name: str) -> gluon.Block:
    gluoncv.model_zoo.model_store.download = gluon.model_zoo.model_store.download = refuse
    task, _, own, _ = MODELS[name]
    options = {} if task == "Classification" else {"pretrained_base": False}
    return own() if own else gluoncv.model_zoo.get_model(name, pretrained=False, **options)


def flat(outputs: Any) -> list[nd.NDArray]:
    if isinstance(outputs, (list, tuple)):
        return [array for part in outputs for array in flat(part)]
    return [outputs] if isinstance(outputs, nd.NDArray) and outputs.dtype == np.float32 else []


def measure(name: str, is_seeded: bool) -> dict[str, float]:
    warnings.simplefilter("ignore")
    model, baseline = MODELS[name], resident_mb()
    net, inputs = build(name), model.inputs(*model.shape)
    if is_seeded:  # some of the zoo's functions initialize the whole net
        gs.convert(net, BUDGET, custom=True, discard_weights=True)
    # Stock Gluon would give Xavier the vectors of SSD's SymbolBlock too, and raise.
    net.initialize(mx.init.Uniform() if name.startswith("ssd") else mx.init.Xavier())
    if is_seeded and name.startswith("center_net"):  # its bilinear filters go on a base
        gs.convert(net, BUDGET, base=True)
    net.hybridize(static_alloc=True, static_shape=True)
    with gs.override_trainer(recipe=gs.Recipe(1000), selection=gs.Regrow(STEPS)):
        trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 1e-5})
    for _ in range(STEPS):
        with autograd.record():
            loss = sum(y.square().mean() for y in flat(net(*inputs)))
        loss.backward()
        trainer.step(1, ignore_stale_grad=True)
        nd.waitall()
    found = {"peak": resident_mb("VmHWM") - baseline}
    return {**found, **seeded_share(net), "gap": gap(name, net, inputs)} if is_seeded else found


def seeded_share(net: gluon.Block) -> dict[str, float]:
    params = [p for p in net.collect_params().values() if p.grad_req != "null"]
    sizes = {p: math.prod(p.shape) for p in params if sum(n > 1 for n in p.shape) > 1}
    seeded = sum(size for p, size in sizes.items() if isinstance(p, gs.SeededWeight))
    return {"values": sum(sizes.values()), "share": seeded / sum(sizes.values())}


def gap(name: str, net: gluon.Block, inputs: list[Any]) -> float:
    """The largest difference from a stock net of the same values, over the largest output."""
    stock, task = build(name), MODELS[name].task
    inputs = inputs if task in ("Detection", "Text") else [inputs[0][:1]]
    with tempfile.TemporaryDirectory() as folder:
        net.save_parameters(f"{folder}/net.params")
        stock.load_parameters(f"{folder}/net.params", ignore_extra="rcnn" in name)
    net.hybridize()  # a compiled block keeps the mode in which it was traced
    if "rcnn" in name:  # its heads see boxes that are drawn at random, so they are compared apart
        (features,), (theirs,) = (flat(each.features(inputs[0])) for each in (net, stock))
        crops = features[:, :, :14, :14]
        pairs = [(features, theirs), (net.top_features(crops), stock.top_features(crops))]
    else:
        # In prediction a detector sorts its boxes, and rounding would reorder them.
        with autograd.train_mode() if task == "Detection" else autograd.predict_mode():
            pairs = list(zip(flat(net(*inputs)), flat(stock(*inputs))))
    gaps = [abs(a - b).max().asscalar() / (abs(b).max().asscalar() or 1) for a, b in pairs]
    return float(np.max(gaps))


if __name__ == "__main__":
    serve(measure)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=USUAL, choices=MODELS, metavar="MODEL")
    args, rows = parser.parse_args(), []
    for name in args.only:
        # With MKLDNN, the stock video nets fail in backward.
        environment = {"MXNET_MKLDNN_ENABLED": "0"} if MODELS[name].task == "Video" else {}
        stock, seeded = call(name, False, **environment), call(name, True)
        row = [name, MODELS[name].task, "x".join(map(str, MODELS[name].shape))]
        row += f"{seeded['values'] / 1e6:.1f}", f"{seeded['share']:.1%}", f"{seeded['gap']:.0e}"
        rows.append([*row, f"{stock['peak']:.0f}", f"{seeded['peak'] / stock['peak']:.2f}"])
        print(*rows[-1], sep="  ", file=sys.stderr, flush=True)
    head = ["Model", "Task", "Input", "Matrices, M values", "Seeded", "Gap from stock"]
    print_table("toolkits", [*head, "Stock, MB", "Memory, x stock's"], rows)
