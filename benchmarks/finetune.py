"""Fine-tuning distilgpt2 on the text, beside peft's LoRA and full fine-tuning in stock Gluon.

All sides take the same 120 steps of 128 tokens with Adam, without dropout. Choose each side's rate
with --validate, which judges on the text's ninth tenth. Otherwise the last tenth is the judge.
"""

from __future__ import annotations

import argparse
import importlib
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from common import call, print_table, resident_mb, serve

STEPS, VALUES = 120, 589_824  # as many as LoRA trains, at rank 8 on all linear layers
TITLES = {"ours": "gluon_seeded", "lora": "LoRA, PyTorch", "full": "Full, stock Gluon"}
TITLES["ours, reselecting"] = "gluon_seeded, with positions that move"


def example(name: str) -> Any:
    """A script of examples/, which has its own `common`."""
    sys.modules.pop("common", None)
    sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
    return importlib.import_module(name)


def timed(step: Any, windows: np.ndarray, baseline: float) -> dict[str, float]:
    start = time.perf_counter()
    for window in windows:
        step(window)
    return {
        "seconds": (time.perf_counter() - start) / len(windows),
        "mb": resident_mb("VmHWM") - baseline,
    }


def in_gluon(
    side: str, rate: float, folder: Path, work: Path, train: np.ndarray, test: np.ndarray
) -> dict:
    gpt2 = example("gpt2")
    gs, gluon, nd, baseline = gpt2.gs, gpt2.gluon, gpt2.nd, resident_mb()
    options = {"learning_rate": rate}
    if side == "full":
        net = gpt2.Gpt2(folder)
        net.load_parameters(str(work / "dense.params"))
        net.hybridize()
        trainer = gluon.Trainer(net.collect_params(), "adam", options)
    else:
        net, rule = gpt2.load(folder, VALUES), gs.selection.scout.Scout(total_steps=STEPS)
        chosen = rule if side == "ours, reselecting" else None
        trainer = gs.Trainer(
            net.collect_params(), "adam", options, recipe=gs.Recipe(STEPS), selection=chosen
        )

    def step(window: np.ndarray) -> None:
        if side == "full":
            net.collect_params().setattr("lr_mult", taper(trainer.optimizer.num_update + 1))
        gpt2.train_step(net, trainer, window)
        nd.waitall()

    found = {**timed(step, train, baseline), "loss": gpt2.mean_loss(net, test)}
    if side == "full":
        return {**found, "bytes": (work / "dense.params").stat().st_size, "shipped": found["loss"]}
    gs.save_checkpoint(work / "tuned", net, bits=4)
    gs.load_checkpoint(work / "tuned", net)
    return {**found, "bytes": (work / "tuned").stat().st_size, "shipped": gpt2.mean_loss(net, test)}


def taper(step: int) -> float:
    """The rivals get the Recipe's."""
    return min(1, (STEPS - step + 1) / (0.3 * STEPS))


def in_torch(rate: float, folder: Path, train: np.ndarray, test: np.ndarray) -> dict:
    import peft
    import torch
    import torch._dynamo
    from transformers import GPT2LMHeadModel

    baseline = resident_mb()
    config = peft.LoraConfig(r=8, target_modules="all-linear", fan_in_fan_out=True)
    net = peft.get_peft_model(
        GPT2LMHeadModel.from_pretrained(folder, use_cache=False), config
    ).eval()
    params = [param for param in net.parameters() if param.requires_grad]
    assert sum(param.numel() for param in params) == VALUES
    optimizer = torch.optim.Adam(params, rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: taper(done + 1))

    def loss(window: np.ndarray) -> Any:
        ids = torch.from_numpy(window)
        return torch.nn.functional.cross_entropy(net(input_ids=ids[None, :-1]).logits[0], ids[1:])

    def step(window: np.ndarray) -> None:
        optimizer.zero_grad()
        loss(window).backward()
        optimizer.step()
        schedule.step()

    found = timed(step, train, baseline)
    with torch.no_grad():
        found["loss"] = found["shipped"] = float(np.mean([loss(window) for window in test]))
    return {**found, "bytes": 2 * VALUES}


def prepare(model: str, text: str, work: Path, validate: bool) -> str:
    gpt2 = example("gpt2")
    folder = gpt2.download(model)
    tokenizer = gpt2.Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = np.array(tokenizer.encode(Path(text).read_text("utf-8")).ids)
    windows, rng = ids[: len(ids) // 129 * 129].reshape(-1, 129), np.random.default_rng(0)
    train, ninth, last = np.split(windows, [len(windows) * 8 // 10, len(windows) * 9 // 10])
    np.save(work / "train", rng.permutation(train)[:STEPS])
    np.save(work / "test", rng.permutation(ninth if validate else last)[:24])
    gpt2.gs.save_checkpoint(work / "start", gpt2.load(folder, 0))
    gpt2.gs.merge(work / "start", work / "dense.params")
    return str(folder)


def run(side: str, work: str, *arguments: Any) -> Any:
    if side == "prepare":
        return prepare(arguments[0], arguments[1], Path(work), arguments[2])
    rate, folder = arguments[0], Path(arguments[1])
    windows = [np.load(Path(work, f"{name}.npy")) for name in ("train", "test")]
    if side == "lora":
        return in_torch(rate, folder, *windows)
    return in_gluon(side, rate, folder, Path(work), *windows)


if __name__ == "__main__":
    serve(run)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="has text/tinyshakespeare.txt")
    parser.add_argument(
        "--rates", required=True, nargs=len(TITLES), type=float, help=str([*TITLES])
    )
    parser.add_argument("--validate", action="store_true")
    args, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as work:
        text = str(Path(args.data, "text/tinyshakespeare.txt"))
        folder = call("prepare", work, "distilbert/distilgpt2", text, args.validate)
        for side, rate in zip(TITLES, args.rates):
            r = call(side, work, rate, folder)
            figures = (
                f"{r['loss']:.3f}",
                f"{r['mb']:.0f}",
                f"{r['seconds']:.2f}",
                f"{r['bytes'] / 1e3:,.0f}",
            )
            rows.append([TITLES[side], rate, *figures, f"{r['shipped']:.3f}"])
    print_table(["Side", "Rate", "Loss", "Peak MB", "Seconds a step", "File, KB", "Its loss"], rows)
