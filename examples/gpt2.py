"""Fine-tune distilgpt2 on a text file, in less memory than its own file, and sample from it."""

from __future__ import annotations

import argparse
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from common import download, read_text
from tokenizers import Tokenizer
from tqdm import trange

import gluon_seeded as gs

from mxnet import autograd, gluon, nd
from mxnet.gluon import nn
from mxnet.ndarray import NDArray

CONTEXT = 128


class Attend(gluon.HybridBlock):
    """Causal attention within one sequence, from (time, 3 * width) to (time, width)."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.scale = heads, (width / heads) ** -0.5

    def hybrid_forward(self, F: Any, x: NDArray, mask: NDArray) -> NDArray:
        heads = x.reshape((0, 3 * self.heads, -1)).swapaxes(0, 1)
        q, k, v = (
            heads.slice_axis(axis=0, begin=n * self.heads, end=(n + 1) * self.heads)
            for n in range(3)
        )
        scores = F.broadcast_add(F.batch_dot(q * self.scale, k, transpose_b=True), mask)
        return F.batch_dot(scores.softmax(), v).swapaxes(0, 1).reshape((0, -1))


class Gelu(gluon.HybridBlock):
    """GPT-2's approximation, with its tanh written as a sigmoid."""

    def hybrid_forward(self, F: Any, x: NDArray) -> NDArray:
        return x * F.Activation(x * (1.5957691 + 0.0713548 * x.square()), "sigmoid")


class Layer(gluon.HybridBlock):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(), nn.LayerNorm()
        self.attn_c_attn, self.attn_c_proj = nn.Dense(3 * width), nn.Dense(width)
        self.mlp_c_fc, self.mlp_c_proj = nn.Dense(4 * width), nn.Dense(width)
        self.attend, self.gelu = Attend(width, heads), Gelu()

    def hybrid_forward(self, F: Any, x: NDArray, mask: NDArray) -> NDArray:
        x = x + self.attn_c_proj(self.attend(self.attn_c_attn(self.ln_1(x)), mask))
        return x + self.mlp_c_proj(self.gelu(self.mlp_c_fc(self.ln_2(x))))


class Gpt2(gluon.Block):
    """From one sequence of ids to the next token's scores, as (1, time, words)."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        config = json.loads((folder / "config.json").read_bytes())
        width, words = config["n_embd"], config["vocab_size"]
        self.wte, self.wpe = nn.Embedding(words, width), nn.Embedding(config["n_positions"], width)
        self.h, self.ln_f = nn.HybridSequential(), nn.LayerNorm()
        self.h.add(*(Layer(width, config["n_head"]) for _ in range(config["n_layer"])))
        self.head = nn.Dense(
            words, use_bias=False, flatten=False, in_units=width, params=self.wte.params
        )

    def forward(self, ids: NDArray, first: int = 0) -> NDArray:
        """Scores are computed from place `first` on."""
        mask = nd.array(np.triu(np.full((1, len(ids), len(ids)), -1e9), 1))
        x = self.wte(ids) + self.wpe(nd.arange(len(ids)))
        for layer in self.h:
            x = layer(x, mask)
        return self.head(self.ln_f(x[first:] if first else x).expand_dims(0))


def published_name(name: str) -> str:
    name = name.replace("gamma", "weight").replace("beta", "bias")
    return "transformer." + re.sub(r"(attn|mlp)_c", r"\1.c", name)


def load(folder: Path, budget: float) -> Gpt2:
    net = Gpt2(folder)
    # On held-out text, the budget did most in the matrices that read the residual stream.
    net.collect_params().setattr("grad_req", "null")
    for layer in net.h:
        layer.attn_c_attn.weight.grad_req = layer.mlp_c_fc.weight.grad_req = "write"
    # GPT-2 stores its layers' matrices as (inputs, outputs).
    gs.convert(net, budget, base=folder, rename=published_name, transposed=net.h)
    net.hybridize()
    return net


def trainer_for(net: Gpt2, rate: float, steps: int, **more: Any) -> gs.Trainer:
    """The decay is such that the deltas forget over about the length of the run."""
    settings = {"recipe": gs.Recipe(steps), "delta_decay": 120 / steps, **more}
    return gs.Trainer(net.collect_params(), "adam", {"learning_rate": rate}, **settings)


def train_step(net: Gpt2, trainer: gluon.Trainer, window: np.ndarray) -> None:
    with autograd.record():
        scores = net(nd.array(window[:-1]))
    # Cross-entropy's gradient, made in place: each array of the vocabulary's size takes 25 MB.
    slopes = scores.detach()[0]
    nd.softmax(slopes, out=slopes)
    slopes[np.arange(len(slopes)), window[1:]] -= 1
    scores.backward(slopes.reshape(scores.shape))
    trainer.step(len(window) - 1)


def mean_loss(net: Gpt2, windows: np.ndarray) -> float:
    losses = (
        -net(nd.array(w[:-1]))[0].log_softmax().pick(nd.array(w[1:])).asnumpy() for w in windows
    )
    return float(np.mean(list(losses)))


def sample(net: Gpt2, ids: list[int], count: int) -> list[int]:
    for _ in range(count):
        scores = net(nd.array(ids[-CONTEXT:]), min(len(ids), CONTEXT) - 1)[0, 0].asnumpy()
        best = np.argsort(scores)[-40:]
        ids = [*ids, int(best[np.argmax(scores[best] / 0.8 + np.random.gumbel(size=len(best)))])]
    return ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="UTF-8 text (Python's own help topics)")
    add("--model", default="distilbert/distilgpt2", help="a folder, or a name on Hugging Face")
    add("--budget", type=float, default=0.024, help="the trained share of the unfrozen values")
    add("--steps", type=int, default=120)
    add("--rate", type=float, default=1.8e-3, help="Adam's")
    add("--out", type=Path, default=Path("gpt2.ckpt"))
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if not 0 < args.rate < 1:
        parser.error("--rate must be between 0 and 1")

    text, folder = read_text(args.text), download(args.model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = np.array([i for line in text.splitlines(True) for i in tokenizer.encode(line).ids])
    if len(ids) < 10 * (CONTEXT + 1):
        raise SystemExit(
            f"error: the text is too short: {len(ids)} tokens, of {10 * (CONTEXT + 1)} needed"
        )
    windows = ids[: len(ids) // (CONTEXT + 1) * (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    train, test = np.split(windows, [len(windows) * 9 // 10])

    net = load(folder, args.budget)
    trainer = trainer_for(net, args.rate, args.steps)
    for _ in trange(args.steps, desc="GPT-2"):
        train_step(net, trainer, train[np.random.randint(len(train))])
    gs.save_checkpoint(args.out, net, bits=4)

    with gs.base_only(net):
        before = mean_loss(net, test[:10])
    print(tokenizer.decode(sample(net, test[0, :8].tolist(), 40)))
    print(f"held-out loss: {mean_loss(net, test[:10]):.3f} (the base: {before:.3f})")
    print(f"{args.out}: {args.out.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
