"""Fine-tune distilgpt2 on a text file, in less memory than its own file, and sample from it."""

from __future__ import annotations

import argparse
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from common import download, draw, read_text
from tokenizers import Tokenizer
from tqdm import trange

import gluon_seeded as gs

from mxnet import autograd, gluon, nd
from mxnet.gluon import nn
from mxnet.ndarray import NDArray

CONTEXT = 128


class Layer(gluon.Block):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(), nn.LayerNorm()
        self.attn_c_attn, self.attn_c_proj, self.mlp_c_fc, self.mlp_c_proj = (
            nn.Dense(times * width, flatten=False) for times in (3, 1, 4, 1)
        )
        self.attend = gs.nn.Attention(heads, causal=True)
        self.gelu = gs.nn.GatedActivation("gelu_tanh")

    def forward(self, x: NDArray) -> NDArray:
        x = gs.nn.chain(
            x, self.ln_1, self.attn_c_attn, self.attend, self.attn_c_proj, residual=True
        )
        return gs.nn.chain(x, self.ln_2, self.mlp_c_fc, self.gelu, self.mlp_c_proj, residual=True)


class Gpt2(gluon.Block):
    """From one sequence of ids to the inputs of `head`, as (1, time, width)."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        config = json.loads((folder / "config.json").read_bytes())
        width, words = config["n_embd"], config["vocab_size"]
        self.wte, self.wpe = nn.Embedding(words, width), nn.Embedding(config["n_positions"], width)
        self.h, self.ln_f = nn.Sequential(), nn.LayerNorm()
        self.h.add(*(Layer(width, config["n_head"]) for _ in range(config["n_layer"])))
        self.head = nn.Dense(words, None, False, False, in_units=width, params=self.wte.params)

    def forward(self, ids: NDArray) -> NDArray:
        return self.ln_f(self.h((self.wte(ids) + self.wpe(nd.arange(len(ids)))).expand_dims(0)))


def published_name(name: str) -> str:
    name = name.replace("gamma", "weight").replace("beta", "bias")
    return "transformer." + re.sub(r"(attn|mlp)_c", r"\1.c", name)


def load(folder: Path, budget: float) -> Gpt2:
    net = Gpt2(folder)
    # On held-out text, the budget did most in the matrices that read the residual stream.
    targets = ["attn_c_attn.weight", "mlp_c_fc.weight"]
    # GPT-2 stores its layers' matrices as (inputs, outputs).
    return gs.convert(
        net, budget, base=folder, rename=published_name, transposed=net.h, targets=targets
    )


def trainer_for(net: Gpt2, rate: float, steps: int, **more: Any) -> gs.Trainer:
    """The decay is such that the deltas forget over about the length of the run."""
    settings = {"recipe": gs.Recipe(steps), "delta_decay": 120 / steps, **more}
    return gs.Trainer(net.collect_params(), "adam", {"learning_rate": rate}, **settings)


def losses(net: Gpt2, window: np.ndarray) -> NDArray:
    return gs.nn.cross_entropy(net.head, net(nd.array(window[:-1])), nd.array(window[None, 1:]))


def train_step(net: Gpt2, trainer: gluon.Trainer, window: np.ndarray) -> None:
    with autograd.record():
        loss = losses(net, window)
    loss.backward()
    trainer.step(loss.size)


def mean_loss(net: Gpt2, windows: np.ndarray) -> float:
    return float(np.mean([losses(net, window).asnumpy() for window in windows]))


def sample(net: Gpt2, ids: list[int], count: int) -> list[int]:
    for _ in range(count):
        ids = [*ids, draw(net.head(net(nd.array(ids[-CONTEXT:]))[0, -1]).asnumpy())]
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
