"""Fine-tuning distilgpt2 on the text, beside peft's LoRA and full fine-tuning with stock layers.

All sides take the same 120 steps of 128 tokens with Adam, without dropout, and are judged on the
text's last tenth. --validate instead tries each side's rates, and judges on the ninth tenth.
"""

from __future__ import annotations

import argparse
import importlib
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable, NamedTuple

import numpy as np
from common import CORES, call, call_all, in_turns, print_table, resident_mb, serve, speedup

STEPS, ROUNDS = 120, 12
VALUES = 589_824  # as many as LoRA trains, at rank 8 on all linear layers


class Side(NamedTuple):
    title: str
    rates: tuple[float, ...]
    """Those that --validate tries, with the best first."""


SIDES = {
    "ours": Side("gluon_seeded", (1.8e-3, 9e-4, 1.3e-3, 2.5e-3)),
    "lora": Side("LoRA, PyTorch", (2e-3, 1e-3, 2.8e-3)),
    "full": Side("Full, gluon.Trainer", (1e-4, 5e-5, 2e-4)),
    "first": Side("gluon_seeded, at the largest first gradients", (2e-4, 1e-4, 4e-4)),
    "moving": Side("gluon_seeded, with positions that keep moving", (2e-4, 1e-4, 4e-4)),
}


class Learner(NamedTuple):
    baseline: float
    """Resident megabytes after the imports."""
    step: Callable[[np.ndarray], None]
    judge: Callable[[np.ndarray], dict[str, float]]


def example(name: str) -> Any:
    """A script of examples/, which has its own `common`."""
    sys.modules.pop("common", None)
    sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
    return importlib.import_module(name)


def taper(step: int) -> float:
    """The rivals get the Recipe's."""
    return min(1, (STEPS - step + 1) / (0.3 * STEPS))


def ours(side: str, rate: float, folder: Path, _: Path) -> Learner:
    gpt2 = example("gpt2")
    gs, baseline = gpt2.gs, resident_mb()
    importlib.import_module("mxnet").random.seed(0)

    class Once(gs.Regrow):
        def is_due(self, step: int) -> bool:
            return step == 1

    rules = {"first": Once(share=0.999), "moving": gs.selection.scout.Scout(total_steps=STEPS)}
    net = gpt2.load(folder, VALUES)
    trainer = gpt2.trainer_for(net, rate, STEPS, selection=rules.get(side))

    def judge(test: np.ndarray) -> dict[str, float]:
        loss = gpt2.mean_loss(net, test)
        with tempfile.TemporaryDirectory() as scratch:
            gs.save_checkpoint(path := Path(scratch, "tuned"), net, bits=4)
            gs.load_checkpoint(path, net)
            return {
                "loss": loss,
                "bytes": path.stat().st_size,
                "shipped": gpt2.mean_loss(net, test),
            }

    return Learner(baseline, lambda window: gpt2.train_step(net, trainer, window), judge)


def full(_: str, rate: float, folder: Path, work: Path) -> Learner:
    gpt2 = example("gpt2")
    baseline, net = resident_mb(), gpt2.Gpt2(folder)
    net.load_parameters(str(work / "dense.params"))
    net.hybridize()
    nd, trainer = gpt2.nd, gpt2.gluon.Trainer(net.collect_params(), "adam", {"learning_rate": rate})

    def step(window: np.ndarray) -> None:
        trainer.set_learning_rate(rate * taper(trainer.optimizer.num_update + 1))
        with gpt2.autograd.record():
            scores = net.head(net(nd.array(window[:-1])))
        # Cross-entropy's gradient, made in place: each array of the vocabulary's size takes 25 MB.
        slopes = scores.detach()[0]
        nd.softmax(slopes, out=slopes)
        slopes[np.arange(len(slopes)), window[1:]] -= 1
        scores.backward(slopes.reshape(scores.shape))
        trainer.step(len(window) - 1)
        nd.waitall()

    def judge(test: np.ndarray) -> dict[str, float]:
        size = sum(param.data().size for param in set(net.collect_params().values()))
        return {"loss": gpt2.mean_loss(net, test), "bytes": 2 * size}

    return Learner(baseline, step, judge)


def lora(_: str, rate: float, folder: Path, __: Path) -> Learner:
    import peft
    import torch
    import torch._dynamo
    from transformers import GPT2LMHeadModel

    baseline = resident_mb()
    torch.manual_seed(0)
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

    @torch.no_grad()
    def judge(test: np.ndarray) -> dict[str, float]:
        return {"loss": float(np.mean([loss(window) for window in test])), "bytes": 2 * VALUES}

    return Learner(baseline, step, judge)


def prepare(work: Path, text: str, validate: bool) -> list[Any]:
    """Write the data, and the model as a stock net's file. Returns its folder, size and loss."""
    gpt2 = example("gpt2")
    folder = gpt2.download("distilbert/distilgpt2")
    tokenizer = gpt2.Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = np.array(tokenizer.encode(Path(text).read_text("utf-8")).ids)
    windows, rng = ids[: len(ids) // 129 * 129].reshape(-1, 129), np.random.default_rng(0)
    train, ninth, last = np.split(windows, [len(windows) * 8 // 10, len(windows) * 9 // 10])
    np.save(work / "train", rng.permutation(train)[:STEPS])
    np.save(work / "test", test := rng.permutation(ninth if validate else last)[:24])
    gpt2.gs.save_checkpoint(work / "start", net := gpt2.load(folder, 0))
    gpt2.gs.merge(work / "start", work / "dense.params")
    return [str(folder), (folder / "model.safetensors").stat().st_size, gpt2.mean_loss(net, test)]


def rounds(side: str, work: Path, rate: float, folder: str) -> Iterator[Any]:
    """Get ready, then give the seconds of a step in each round, and then the other figures."""
    learner = {"lora": lora, "full": full}.get(side, ours)(side, rate, Path(folder), work)
    yield None
    for windows in np.split(np.load(work / "train.npy"), ROUNDS):
        start = time.perf_counter()
        for window in windows:
            learner.step(window)
        yield (time.perf_counter() - start) / len(windows)
    mb = resident_mb("VmHWM") - learner.baseline
    yield {"mb": mb, **learner.judge(np.load(work / "test.npy"))}


def run(side: str, work: str, *more: Any) -> Any:
    return prepare(Path(work), *more) if side == "prepare" else rounds(side, Path(work), *more)


def try_rates(work: str, folder: str) -> None:
    rows = []
    for name, (title, rates) in SIDES.items():
        runs = call_all([(name, work, rate, folder) for rate in sorted(rates)], CORES)
        cells = (f"{r[-1]['loss']:.3f} at {rate:g}" for rate, r in zip(sorted(rates), runs))
        rows.append([title, ", ".join(cells)])
    print_table(["Side", "Loss on the ninth tenth, by rate"], rows)


def compare(work: str, folder: str) -> None:
    names = list(SIDES)[:3]
    found = in_turns([(name, work, SIDES[name].rates[0], folder) for name in names], ROUNDS + 2)
    rows = [
        [
            SIDES[name].title,
            f"{last['loss']:.3f}",
            f"{last['mb']:.0f}",
            f"{statistics.median(seconds):.2f}",
            speedup(found[1][1:-1], seconds),
            f"{last['bytes'] / 1e3:,.0f}",
            f"{last['shipped']:.3f}" if "shipped" in last else "",
        ]
        for name, (_, *seconds, last) in zip(names, found)
    ]
    head = ["Side", "Loss", "Peak MB", "Step, s", "Speed, x LoRA's", "File, KB", "Its loss"]
    print_table(head, rows)


if __name__ == "__main__":
    serve(run)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="has text/tinyshakespeare.txt")
    parser.add_argument("--validate", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        text = str(Path(args.data, "text/tinyshakespeare.txt"))
        folder, size, loss = call("prepare", work, text, args.validate)
        print(f"The model's file has {size / 2**20:.0f} MB. Its loss is {loss:.3f}.\n")
        (try_rates if args.validate else compare)(work, folder)
