"""A word-level LSTM language model, with tied weights, gradient clipping and truncated BPTT."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from common import read_text, report, start
from tqdm import trange

import gluon_seeded as gs

from mxnet import autograd, gluon, init, lr_scheduler, nd
from mxnet.gluon import nn, rnn
from mxnet.ndarray import NDArray

VOCABULARY, WIDTH, BATCH, BPTT = 1000, 128, 16, 16
RATE, CLIP = 0.01, 0.25


class LanguageModel(gluon.HybridBlock):
    def __init__(self, words: int) -> None:
        super().__init__()
        with self.name_scope():
            self.embedding = nn.Embedding(words, WIDTH)
            self.dropout = nn.Dropout(0.2)
            self.lstm = rnn.LSTM(WIDTH, input_size=WIDTH)
            # One table both reads and predicts words.
            self.decoder = nn.Dense(
                words, in_units=WIDTH, flatten=False, params=self.embedding.params
            )

    def hybrid_forward(
        self, F: Any, words: NDArray, state: list[NDArray]
    ) -> tuple[NDArray, list[NDArray]]:
        outputs, state = self.lstm(self.dropout(self.embedding(words)), state)
        return self.decoder(self.dropout(outputs)), state


def encode(text: str) -> np.ndarray:
    """An id for each word or punctuation mark. The rare ones share id 0."""
    words = re.findall(r"\w+|[^\w\s]", text.lower())
    needed = 10 * 2 * BATCH  # the held-out tenth must give each stream a word and its successor
    if len(words) < needed:
        raise SystemExit(f"error: the text is too short: {len(words)} words, of {needed} needed")
    common = Counter(words).most_common(VOCABULARY - 1)
    ids = {word: rank for rank, (word, _) in enumerate(common, 1)}
    return np.array([ids.get(word, 0) for word in words])


def windows(ids: np.ndarray) -> Iterator[tuple[NDArray, NDArray]]:
    """Words and their successors, as (time, batch). Each window goes on where the last ended."""
    streams = ids[: len(ids) // BATCH * BATCH].reshape(BATCH, -1).T
    for at in range(0, len(streams) - 1, BPTT):
        window = streams[at : at + BPTT + 1]
        yield nd.array(window[:-1]), nd.array(window[1:])


def perplexity(net: LanguageModel, ids: np.ndarray) -> float:
    state, losses = net.lstm.begin_state(BATCH), []
    for words, successors in windows(ids):
        scores, state = net(words, state)
        losses.append(-scores.log_softmax().pick(successors).asnumpy())
    return math.exp(np.concatenate(losses).mean())


def main() -> None:
    args = start(__doc__, steps=600, budget=0.2, text=True)
    ids = encode(read_text(args.text))
    train, test = np.split(ids, [len(ids) * 9 // 10])
    vocabulary = int(ids.max()) + 1

    net = LanguageModel(vocabulary)
    if args.seeded:
        gs.convert(net, args.budget)
    net.initialize(init.Uniform(0.1))
    net.hybridize()

    params = net.collect_params()
    schedule = lr_scheduler.CosineScheduler(args.steps, RATE)
    options = {"learning_rate": RATE, "lr_scheduler": schedule}
    if args.seeded:
        trainer = gs.Trainer(params, "adam", options, recipe=gs.Recipe(args.steps))
    else:
        trainer = gluon.Trainer(params, "adam", options)

    cross_entropy = gluon.loss.SoftmaxCrossEntropyLoss()
    batches = list(windows(train))
    for step in trange(args.steps, desc="LSTM"):
        if step % len(batches) == 0:
            state = net.lstm.begin_state(BATCH)
        words, successors = batches[step % len(batches)]
        # The state carries over from the last window, but its gradient stops here.
        state = [part.detach() for part in state]
        with autograd.record():
            scores, state = net(words, state)
            loss = cross_entropy(scores, successors).mean()
        loss.backward()
        gluon.utils.clip_global_norm([param.grad() for param in params.values()], CLIP)
        trainer.step(1)

    counts = np.bincount(train, minlength=vocabulary) + 1
    unigram = math.exp(-np.log(counts[test] / counts.sum()).mean())
    report("held-out perplexity", perplexity(net, test), "word frequencies alone", unigram, net)


if __name__ == "__main__":
    main()
