"""The pretrained examples' outputs beside those of transformers and timm, before any training."""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
from common import call, print_table, serve
from finetune import example

MODELS = {"gpt2": "distilbert/distilgpt2", "resnet": "timm/resnet18.a1_in1k"}


def scores(name: str, side: str, out: str) -> None:
    rng = np.random.default_rng(0)
    x = (
        rng.integers(50_257, size=128)
        if name == "gpt2"
        else rng.standard_normal((4, 3, 224, 224), "f")
    )
    if side == "ours":
        script = example(name)
        net = script.load(script.download(MODELS[name]), 0.007)
        y = net(script.nd.array(x))
        y = (net.head(y) if name == "gpt2" else y).asnumpy()
    elif name == "gpt2":
        import torch
        from transformers import GPT2LMHeadModel

        y = (
            GPT2LMHeadModel.from_pretrained(MODELS[name])
            .eval()(torch.tensor(x[None]))
            .logits.detach()
        )
    else:
        import timm
        import torch

        y = (
            timm.create_model(f"hf-hub:{MODELS[name]}", pretrained=True)
            .eval()(torch.tensor(x))
            .detach()
        )
    np.save(out, y)


if __name__ == "__main__":
    serve(scores)
    rows = []
    for name, model in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            for side in ("ours", "theirs"):
                call(name, side, str(Path(folder, side)))
            ours, theirs = (np.load(Path(folder, f"{side}.npy")) for side in ("ours", "theirs"))
        rows.append([model, f"{abs(theirs).max():.1f}", f"{abs(ours - theirs).max():.1e}"])
        assert abs(ours - theirs).max() < 1e-4 * abs(theirs).max(), rows[-1]
    print_table(["Model", "Largest score", "Largest difference"], rows)
