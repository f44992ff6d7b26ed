"""A tiny language model with Llama's names, and a folder for it like those on Hugging Face."""

import json
from pathlib import Path

import numpy as np
from helpers import noise
from safetensors.numpy import load_file, save_file

import gluon_seeded as gs

from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

WORDS, WIDTH = 40, 16
IDS = nd.arange(WORDS)


class Layer(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(in_channels=WIDTH)
        self.q_proj = nn.Dense(WIDTH, "tanh", in_units=WIDTH)
        self.up_proj = nn.Dense(WIDTH, use_bias=False, in_units=WIDTH)

    def hybrid_forward(self, F, x):
        return x + self.up_proj(self.q_proj(self.norm(x)))


class Decoder(nn.HybridBlock):
    def __init__(self, tied=True, words=WORDS, depth=2, bias=False):
        super().__init__()
        self.embed_tokens, self.layers = nn.Embedding(words, WIDTH), nn.HybridSequential()
        self.layers.add(*(Layer() for _ in range(depth)))
        shared = self.embed_tokens.params if tied else None
        self.lm_head = nn.Dense(words, use_bias=bias, in_units=WIDTH, params=shared)

    def hybrid_forward(self, F, ids):
        return self.lm_head(self.layers(self.embed_tokens(ids)))


def named(net):
    return net._collect_params_with_prefix()


def arrays_of(net):
    return {name: param.data().asnumpy() for name, param in named(net).items()}


def publish(net, folder="base", shards=1, dtype="f", **config):
    """Write random values for a net, and return them."""
    drawn = {p: noise(*p.shape, seed=n).asnumpy() / 4 for n, p in enumerate(named(net).values())}
    arrays = {name: drawn[param].astype(dtype) for name, param in named(net).items()}
    Path(folder).mkdir()
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    homes = {name: files[n % shards] for n, name in enumerate(arrays)}
    for home in files:
        own = {name: arrays[name] for name in arrays if homes[name] == home}
        save_file(own, Path(folder, home if shards > 1 else "model.safetensors"), {"format": "pt"})
    if shards > 1:
        Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    config = {"torch_dtype": np.dtype(dtype).name, "vocab_size": WORDS, **config}
    Path(folder, "config.json").write_text(json.dumps(config))
    return arrays


def tensors_in(folder):
    return {k: v for path in Path(folder).glob("*.safetensors") for k, v in load_file(path).items()}


def adam(net, **options):
    return gs.Trainer(net.collect_params(), "adam", {"learning_rate": 0.01}, **options)


def fit(net, trainer=None, steps=3, ids=IDS):
    trainer = trainer or adam(net)
    for _ in range(steps):
        with autograd.record():
            scores = net(ids)
            loss = gluon.loss.SoftmaxCrossEntropyLoss()(scores, (ids * 7 + 1) % scores.shape[1])
        loss.backward()
        trainer.step(len(ids))
    return net


def assert_arrays_equal(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], name)
