"""Fine-tune a Llama or Qwen2 model on a text file, in less memory than its weights take.

Ctrl-C stops it, and the same command goes on from there. It ends with a sample, a small checkpoint,
and a merged folder that transformers opens.
"""

from __future__ import annotations

import argparse
import hashlib
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from common import download, draw, read_text
from llama_config import Config, read_config
from tokenizers import Tokenizer
from tqdm import tqdm

import gluon_seeded as gs

from mxnet import autograd, gluon, nd
from mxnet.gluon import nn
from mxnet.ndarray import NDArray

MODEL, BUDGET, RATE = "HuggingFaceTB/SmolLM2-135M-Instruct", 0.023, 5e-4
SAVE_EVERY = 300  # seconds, which is the most that a crash can lose
Cache = gs.nn.KeyValueCache


def projections(config: Config, **shapes: tuple[int, int]) -> gluon.Block:
    """A block that only holds Dense layers, of these (inputs, units), as `q_proj` and so on."""
    block = gluon.Block()
    for name, (inputs, units) in shapes.items():
        layer = nn.Dense(units, use_bias=name in config.biases, flatten=False, in_units=inputs)
        setattr(block, f"{name}_proj", layer)
    return block


class Layer(gluon.Block):
    def __init__(self, config: Config, window: int | None, recompute: bool) -> None:
        super().__init__()
        self.options = {"residual": True, "recompute": recompute}
        width, heads, size = config.width, (config.heads, config.key_heads), config.head_size
        (queries, keys), wide = ((width, count * size) for count in heads), (width, config.hidden)
        self.input_layernorm = gs.nn.RMSNorm(config.epsilon, in_channels=width)
        self.self_attn = projections(config, q=queries, k=keys, v=keys, o=queries[::-1])
        self.attend = gs.nn.Attention(*heads, causal=True, window=window, rotary=config.angles)
        self.post_attention_layernorm = gs.nn.RMSNorm(config.epsilon, in_channels=width)
        self.mlp = projections(config, gate=wide, up=wide, down=wide[::-1])
        self.activate = gs.nn.GatedActivation(config.activation)

    def forward(self, x: NDArray, cache: Cache | None = None) -> NDArray:
        a, m = self.self_attn, self.mlp
        attention = self.input_layernorm, (a.q_proj, a.k_proj, a.v_proj), self.attend, a.o_proj
        mlp = self.post_attention_layernorm, (m.gate_proj, m.up_proj), self.activate, m.down_proj
        x = gs.nn.chain(x, *attention, cache=cache, **self.options)
        return gs.nn.chain(x, *mlp, **self.options)


class Llama(gluon.Block):
    """From (batch, time) ids to the inputs of `lm_head`. Its parts have transformers' names."""

    def __init__(self, config: Config, recompute: bool = True) -> None:
        super().__init__()
        self.embed_tokens, self.layers = nn.Embedding(config.words, config.width), nn.Sequential()
        self.layers.add(*(Layer(config, window, recompute) for window in config.windows))
        self.norm = gs.nn.RMSNorm(config.epsilon, in_channels=config.width)
        tie = self.embed_tokens.params if config.is_tied else None
        self.lm_head = nn.Dense(config.words, None, False, False, in_units=config.width, params=tie)

    def forward(self, ids: NDArray, caches: Sequence[Cache] = ()) -> NDArray:
        x = self.embed_tokens(ids)
        for number, layer in enumerate(self.layers):
            x = layer(x, caches[number] if caches else None)
        return self.norm(x)


def published_name(name: str) -> str:
    return name if name.startswith("lm_head") else "model." + name.replace("gamma", "weight")


def load(
    folder: Path,
    budget: float,
    recompute: bool = True,
    seed: int = 0,
    targets: str | list[str] = "all-linear",
) -> Llama:
    net = Llama(read_config(folder), recompute)
    return gs.convert(net, budget, seed, base=folder, rename=published_name, targets=targets)


def trainer_for(net: Llama, rate: float, steps: int, decay: float | None = None) -> gs.Trainer:
    settings = {"recipe": gs.Recipe(steps), "delta_decay": decay}
    return gs.Trainer(net.collect_params(), "adam", {"learning_rate": rate}, **settings)


def losses(net: Llama, window: np.ndarray) -> NDArray:
    ids, successors = (nd.array(part[None], dtype="int32") for part in (window[:-1], window[1:]))
    return gs.nn.cross_entropy(net.lm_head, net(ids), successors)


def train_step(net: Llama, trainer: gs.Trainer, window: np.ndarray) -> float:
    with autograd.record():
        loss = losses(net, window)
    loss.backward()
    trainer.step(loss.size)
    return float(loss.mean().asscalar())


def mean_loss(net: Llama, windows: np.ndarray) -> float:
    return float(np.mean([losses(net, window).asnumpy() for window in windows]))


def generate(net: Llama, ids: Sequence[int]) -> Iterator[int]:
    """The tokens that follow `ids`, without end."""
    caches = [Cache() for _ in net.layers]
    while True:
        x = net(nd.array([ids], dtype="int32"), caches)
        ids = [draw(net.lm_head(x[0, -1]).asnumpy())]
        yield ids[0]


def read_tokenizer(folder: Path) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # the library raises no narrower kind
        raise SystemExit(f"error: cannot read {folder / 'tokenizer.json'}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def windows_of(text: str, tokenizer: Tokenizer, length: int) -> np.ndarray:
    """Rows of `length` + 1 ids. Each starts with the model's first token, if it has one."""
    lines, first = text.splitlines(True), tokenizer.encode("").ids[:1]
    # The tokenizer takes hundreds of bytes for each token, so it gets a part at a time.
    parts = ("".join(lines[at : at + 200]) for at in range(0, len(lines), 200))
    ids = np.fromiter(
        (i for part in parts for i in tokenizer.encode(part, add_special_tokens=False).ids),
        np.int32,
    )
    count = len(ids) // (step := length + 1 - len(first))
    if count < 2:
        raise SystemExit(
            f"error: the text is too short: {len(ids)} tokens, of {2 * step} needed. "
            "Give more, or a smaller --length."
        )
    starts = np.full((count, len(first)), first, np.int32)
    return np.hstack([starts, ids[: count * step].reshape(count, step)])


def train(net: Llama, trainer: gs.Trainer, windows: np.ndarray, steps: int, state: Path) -> None:
    """Take the steps that `state` has not seen, and keep that file up to date."""
    if state.exists():
        gs.load_checkpoint(state, net, trainer)
        print(f"resuming after step {trainer.optimizer.num_update}, from {state}")
    done, saved_at = trainer.optimizer.num_update, time.monotonic()
    order = np.random.default_rng(0).permutation(len(windows))
    try:
        for step in (bar := tqdm(range(done, steps), "training", steps, initial=done)):
            loss = train_step(net, trainer, windows[order[step % len(order)]])
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            if time.monotonic() > saved_at + SAVE_EVERY:
                gs.save_checkpoint(state, net, trainer)
                saved_at = time.monotonic()
    finally:
        gs.save_checkpoint(state, net, trainer)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help=f"a folder, or a name on Hugging Face ({MODEL})")
    add("--text", type=Path, metavar="FILE", help="UTF-8 text (Python's own help topics)")
    add("--length", type=int, default=512, help="tokens in a step (512)")
    add("--steps", type=int, default=200, help="training steps (200)")
    add("--budget", type=float, default=BUDGET, help=f"the layers' share that trains ({BUDGET})")
    add("--rate", type=float, default=RATE, help=f"Adam's ({RATE})")
    add("--no-recompute", action="store_true", help="keep activations: faster, in more memory")
    add("--out", type=Path, default=Path("llama-tuned"), help="the merged folder (llama-tuned)")
    args = parser.parse_args()
    for name in ("length", "steps"):
        if vars(args)[name] < 1:
            parser.error(f"--{name} must be at least 1")
    for name in ("budget", "rate"):
        if not 0 < vars(args)[name] <= 1:
            parser.error(f"--{name} must be above 0 and at most 1")
    args.out = args.out.expanduser().resolve()
    if args.out.is_file() or not args.out.parent.is_dir() or args.out == Path(args.model).resolve():
        parser.error("--out must be a folder other than the model's, inside one that exists")
    return args


def main() -> None:
    args = parse()
    text, folder = read_text(args.text), download(args.model)
    if args.length > (longest := read_config(folder).longest):
        raise SystemExit(f"error: --length must be at most {longest}, the longest for this model")
    tokenizer = read_tokenizer(folder)
    windows = windows_of(text, tokenizer, args.length)
    training, held_out = np.split(windows, [len(windows) * 9 // 10])
    held_out = held_out[: max(1, 2048 // args.length)]

    # Only a run of the same model, text and settings finds this file.
    settings = repr((folder.resolve(), args.length, args.budget, args.rate)).encode()
    run = hashlib.sha256(settings + windows.tobytes()).hexdigest()[:8]
    state, tuned = Path(f"{args.out}.{run}.resume"), Path(f"{args.out}.ckpt")
    net = load(folder, args.budget, not args.no_recompute)
    train(net, trainer_for(net, args.rate, args.steps), training, args.steps, state)

    with gs.base_only(net):
        before = mean_loss(net, held_out)
    print(f"held-out loss: {mean_loss(net, held_out):.3f} (the base: {before:.3f})")
    prompt = held_out[0, :16].tolist()
    print(tokenizer.decode([*prompt, *islice(generate(net, prompt), 60)]))
    gs.save_checkpoint(tuned, net, bits=4)
    gs.merge(state, args.out, base=folder)
    state.unlink()
    print(f"{tuned}: {tuned.stat().st_size:,} bytes\n{args.out}: the merged model")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        raise SystemExit("stopped: the same command goes on from here") from None
    except (gs.CheckpointError, OSError, FloatingPointError) as error:
        raise SystemExit(f"error: {error}") from None
