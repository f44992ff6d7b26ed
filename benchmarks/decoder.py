"""Fine-tuning and running a Llama or Qwen2 model as examples/llama.py does, beside peft's LoRA.

Both sides train as many values, in float32, with Adam and the Recipe's taper. Memory is the peak of
the whole process, with its imports and its tokenizer.

  steps     the time and memory of a step of 512 tokens, with and without recomputing
  long      the same for 2,048 tokens, recomputed
  generate  tokens a second, with a cache
  logits    their gap from transformers', before training and after merging
  billion   a step on a random base of a billion weights, in the same architecture
  loss      each side tries eight settings on the text's ninth tenth, and runs its best by seed
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Callable, NamedTuple

import numpy as np
from common import (
    CORES,
    call,
    call_all,
    in_turns,
    mean_and_spread,
    print_table,
    resident_mb,
    serve,
    speedup,
)
from finetune import example

RANK, PROMPT, NEW_TOKENS, HELD_OUT = 8, 16, 64, 8192
TITLES = {"lora": "LoRA, peft", "ours": "gluon_seeded"}
READERS = [f"{name}_proj" for name in ("q", "k", "v", "gate", "up")]  # of the residual stream
READERS_RANK = 12  # which gives LoRA 2% more values there
TRIES: dict[str, list[dict[str, Any]]] = {
    "lora": [
        *({"rate": rate} for rate in (5e-4, 7e-4, 1e-3, 1.4e-3, 2e-3)),
        {"rate": 1.4e-3, "decay": 3},
        {"rate": 1e-3, "readers": True},
        {"rate": 2e-3, "falls": True},
    ],
    "ours": [
        *({"rate": rate} for rate in (5e-4, 1e-3, 2e-3)),
        {"rate": 1e-3, "decay": 1},
        *({"rate": rate, "decay": 1, "readers": True} for rate in (6e-4, 1e-3)),
        {"rate": 6e-4, "readers": True, "norms": True},
        {"rate": 1e-3, "readers": True, "falls": True},
    ],
}
BILLION = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_hidden_layers": 22,
    "head_dim": 64,
    "layer_types": None,
}


class Run(NamedTuple):
    """The settings of one process."""

    side: str
    folder: str
    work: str
    """A folder with the text's ids."""
    length: int = 512
    recompute: bool = False
    steps: int = 200
    rate: float = 5e-4
    seed: int = 0
    decay: float | None = None
    readers: bool = False
    """Whether only the `READERS` train, and not all linear layers."""
    norms: bool = False
    """Whether the norms' gains train beside those, within the budget."""
    falls: bool = False
    """Whether the rate falls linearly from the first step on."""


class Model(NamedTuple):
    step: Callable[[np.ndarray], object]
    loss: Callable[[np.ndarray], float]
    logits: Callable[[np.ndarray], np.ndarray]
    generate: Callable[[list[int]], list[int]]
    merge: Callable[[Path], None] | None = None


def _targets(run: Run) -> str | list[str]:
    return READERS + ["gamma"] * run.norms if run.readers else "all-linear"


def ours(run: Run) -> Model:
    llama, folder = example("llama"), Path(run.folder)
    from mxnet.lr_scheduler import PolyScheduler

    empty = llama.Llama(llama.read_config(folder))
    budget = sum(RANK * sum(p.shape) for p in empty.layers.collect_params(".*weight").values())
    budget -= run.norms * sum(p.shape[0] for p in empty.collect_params(".*gamma").values())
    net = llama.load(folder, budget, run.recompute, run.seed, _targets(run))
    trainers = []  # generating needs none

    def step(window: np.ndarray) -> None:
        if not trainers:
            trainers.append(llama.trainer_for(net, run.rate, run.steps, run.decay))
            if run.falls:
                trainers[0].optimizer.lr_scheduler = PolyScheduler(run.steps, run.rate, pwr=1)
        llama.train_step(net, trainers[0], window)

    def merge(out: Path) -> None:
        llama.gs.save_checkpoint(path := out.with_suffix(".ckpt"), net)
        llama.gs.merge(path, out, base=folder)

    return Model(
        step,
        lambda windows: llama.mean_loss(net, windows),
        lambda ids: net.lm_head(net(llama.nd.array(ids[None], dtype="int32"))).asnumpy(),
        lambda prompt: list(islice(llama.generate(net, prompt), NEW_TOKENS)),
        merge,
    )


def lora(run: Run) -> Model:
    """With no steps to take, it is the plain model, which is faster than one with adapters."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(run.seed)
    net = transformers.AutoModelForCausalLM.from_pretrained(run.folder, dtype=torch.float32)
    if run.recompute:
        net.gradient_checkpointing_enable({"use_reentrant": False})
    if run.steps:
        import peft

        rank = READERS_RANK if run.readers else RANK
        net = peft.get_peft_model(
            net, peft.LoraConfig(r=rank, target_modules=_targets(run))
        ).train()
        params = [p for p in net.parameters() if p.requires_grad]
        adam = torch.optim.AdamW(params, run.rate, weight_decay=run.decay or 0, fused=True)
        taper = torch.optim.lr_scheduler.LambdaLR(
            adam,
            lambda n: min(1, (1 - n / run.steps) / 0.3) * (1 - run.falls * (n + 1) / run.steps),
        )

    def logits(ids: np.ndarray) -> torch.Tensor:
        return net(input_ids=torch.tensor(ids[None]).long(), use_cache=False).logits

    def loss(window: np.ndarray) -> torch.Tensor:
        successors = torch.tensor(window[1:]).long()
        return torch.nn.functional.cross_entropy(logits(window[:-1])[0], successors)

    def step(window: np.ndarray) -> None:
        adam.zero_grad()
        loss(window).backward()
        adam.step()
        taper.step()

    def generate(prompt: list[int]) -> list[int]:
        counts = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        ids, options = torch.tensor([prompt]), {"do_sample": True, "top_k": 40, "temperature": 0.8}
        found = net.generate(ids, attention_mask=torch.ones_like(ids), **counts, **options)
        return found[0, len(prompt) :].tolist()

    return Model(
        step,
        torch.no_grad()(lambda windows: float(np.mean([loss(window) for window in windows]))),
        torch.no_grad()(lambda ids: logits(ids).numpy()),
        generate,
    )


def windows(run: Run, tenths: slice) -> np.ndarray:
    """Those of a part of the text, shuffled alike for both sides."""
    ids = np.load(Path(run.work, "ids.npy"))
    ids = ids[len(ids) * tenths.start // 10 : len(ids) * tenths.stop // 10]
    rows = ids[: len(ids) // (run.length + 1) * (run.length + 1)].reshape(-1, run.length + 1)
    return np.random.default_rng(0 if tenths.start else run.seed).permutation(rows)


def timed(run: Run, model: Model, generates: bool) -> Iterator[tuple[float, float]]:
    """The seconds of each turn, and the peak so far."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(Path(run.folder, "tokenizer.json")))
    for window in windows(run, slice(0, 8)):
        start = time.perf_counter()
        if generates:
            tokenizer.decode(found := model.generate(window[:PROMPT].tolist()))
            assert len(found) == NEW_TOKENS
        else:
            model.step(window)
        yield time.perf_counter() - start, resident_mb("VmHWM")


def serve_run(task: str, settings: list[Any], *more: Any) -> Any:
    run = Run(*settings)
    if task == "prepare":
        return prepare(run, *more)
    model = {"ours": ours, "lora": lora}[run.side](run)
    if task in ("step", "generate"):
        return timed(run, model, task == "generate")
    training = windows(run, slice(0, 8))
    for step in range(run.steps):
        model.step(training[step % len(training)])
    if task == "loss":
        return model.loss(windows(run, slice(*more))[: HELD_OUT // run.length])
    np.save(Path(run.work, run.side), model.logits(windows(run, slice(9, 10))[0, :-1]))
    return model.merge(Path(run.work, "merged")) if run.steps else None


def prepare(run: Run, text: str) -> str:
    """Write the text's ids, and return the model's folder."""
    llama = example("llama")
    tokenizer = llama.read_tokenizer(folder := llama.download(run.folder))
    ids = tokenizer.encode(llama.read_text(Path(text)), add_special_tokens=False).ids
    np.save(Path(run.work, "ids"), np.array(ids, np.int32))
    return str(folder)


def compare(task: str, runs: list[Run], turns: int) -> None:
    """The first turn warms up, and the first run is the one to beat."""
    found = in_turns([(task, run) for run in runs], turns + 1)
    rows, times = [], [[seconds for seconds, _ in values[1:]] for values in found]
    for run, seconds, values in zip(runs, times, found):
        title, median = TITLES[run.side], statistics.median(seconds)
        if task == "step":
            cells = (
                f"{title}, {run.length:,} tokens{', recomputed' * run.recompute}",
                f"{median:.2f}",
            )
        else:
            cells = title.replace(TITLES["lora"], "transformers"), f"{NEW_TOKENS / median:.1f}"
        rows.append([*cells, speedup(times[0], seconds), f"{values[-1][1]:,.0f}"])
    figure = "Step, s" if task == "step" else "Tokens a second"
    print_table(["Side", figure, "Speed, x the first row's", "Peak MB"], rows)


def logits(run: Run, steps: int) -> None:
    rows, plain = [], run._replace(side="lora", steps=0)
    cases = {
        "Before training": (run._replace(steps=0), plain),
        f"Merged after {steps} steps": (
            run._replace(steps=steps),
            plain._replace(folder=f"{run.work}/merged"),
        ),
    }
    first = None
    for title, runs in cases.items():
        for each in runs:
            call("logits", each)
        own, theirs = (np.load(Path(run.work, f"{each.side}.npy")) for each in runs)
        first = theirs if first is None else first
        figures = abs(theirs).max(), abs(theirs - first).max()
        rows.append([title, *(f"{n:.1f}" for n in figures), f"{abs(own - theirs).max():.1e}"])
    print_table(["Logits", "Largest", "Largest change", "Largest gap from transformers'"], rows)


def billion(run: Run) -> None:
    from gluon_seeded.core import dtypes
    from gluon_seeded.files import params, safetensors

    llama, folder = example("llama"), Path(run.work, "billion")
    folder.mkdir()
    config = json.loads(Path(run.folder, "config.json").read_bytes()) | BILLION
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    (folder / "tokenizer.json").write_bytes(Path(run.folder, "tokenizer.json").read_bytes())
    net, rng = llama.Llama(llama.read_config(folder)), np.random.default_rng(0)
    pool = dtypes.rounded(0.02 * rng.standard_normal(1 << 22, np.float32), dtypes.BFLOAT16)

    def values(shape: tuple[int, ...]) -> Iterator[np.ndarray]:
        """Each row starts somewhere in one pool of numbers, since drawing a billion is slow."""
        if len(shape) == 1:
            yield dtypes.rounded(np.ones(shape, np.float32), pool.dtype)
        for start in rng.integers(len(pool) - shape[-1], size=shape[0] * (len(shape) - 1)):
            yield pool[start : start + shape[1]]

    shapes = {name: p.shape for name, p in net._collect_params_with_prefix().items()}
    del shapes["lm_head.weight"]
    tensors = {
        llama.published_name(name): params.Contents(pool.dtype, shape, values(shape))
        for name, shape in shapes.items()
    }
    with (folder / "model.safetensors").open("wb") as file:
        safetensors.write(file, tensors, safetensors.PLAIN)
    ((*_, (seconds, peak)),) = in_turns(
        [("step", run._replace(folder=str(folder), recompute=True))], 2
    )
    count = sum(int(np.prod(shape)) for shape in shapes.values())
    print_table(
        ["Weights", "Step of 512 tokens, s", "Peak MB"],
        [[f"{count:,}", f"{seconds:.1f}", f"{peak:.0f}"]],
    )


def loss(run: Run, seeds: int) -> None:
    tried, rows = [], [["The base", f"{call('loss', run._replace(steps=0), 9, 10):.3f}"]]
    for side, settings in TRIES.items():
        tries = [run._replace(side=side, **each) for each in settings]
        scores = call_all([("loss", each, 8, 9) for each in tries], CORES)
        best = tries[int(np.nanargmin(scores))]
        found = call_all([("loss", best._replace(seed=n), 9, 10) for n in range(seeds)], CORES)
        tried += [[TITLES[side], each, f"{score:.3f}"] for each, score in zip(settings, scores)]
        rows.append([TITLES[side], mean_and_spread(found, 3)])
    print_table(["Side", "Settings", "Loss on the ninth tenth"], tried)
    print_table(["Side", f"Last tenth, after {run.steps} steps of {run.length} tokens"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, parts = parser.add_argument, ["steps", "long", "generate", "logits", "billion", "loss"]
    add("--data", required=True, help="has text/tinyshakespeare.txt")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a name")
    add("--parts", nargs="+", choices=parts, default=parts)
    add("--turns", type=int, default=7, help="timed turns, and steps before merging (7)")
    add("--steps", type=int, default=200, help="of a run for the loss (200)")
    add("--length", type=int, default=128, help="tokens in a step, for the loss (128)")
    add("--seeds", type=int, default=3, help="for the loss (3)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        run, text = Run("ours", args.model, work), Path(args.data, "text/tinyshakespeare.txt")
        run = run._replace(folder=call("prepare", run, str(text)))
        sides = [run._replace(side=side) for side in TITLES]
        if "steps" in args.parts:
            compare(
                "step",
                [r._replace(recompute=on) for on in (False, True) for r in sides],
                args.turns,
            )
        if "long" in args.parts:
            compare("step", [r._replace(recompute=True, length=2048) for r in sides], args.turns)
        if "generate" in args.parts:
            compare("generate", [r._replace(steps=0) for r in sides], args.turns)
        if "logits" in args.parts:
            logits(run, args.turns)
        if "billion" in args.parts:
            billion(run)
        if "loss" in args.parts:
            loss(run._replace(steps=args.steps, length=args.length), args.seeds)


if __name__ == "__main__":
    serve(serve_run)
    main()
