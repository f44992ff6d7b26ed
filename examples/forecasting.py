"""Forecast hourly series with GluonTS, which builds the net, the trainer and the predictor."""

from __future__ import annotations

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np

import gluon_seeded as gs

import mxnet as mx
from gluonts.dataset.common import ListDataset
from gluonts.model.predictor import Predictor
from gluonts.mx import DeepAREstimator, SimpleFeedForwardEstimator, Trainer, TransformerEstimator

DAY, BATCHES = 24, 50
MODELS = {
    "deepar": lambda **options: DeepAREstimator(freq="H", **options),
    "feedforward": lambda **options: SimpleFeedForwardEstimator(
        num_hidden_dimensions=[256, 256], **options
    ),
    "transformer": lambda **options: TransformerEstimator(freq="H", **options),
}


def make_series(count: int = 100, days: int = 45) -> np.ndarray:
    """Loads with a daily shape of their own, quieter weekends, a drifting level, and noise."""
    rng, hours = np.random.default_rng(0), np.arange(days * DAY)
    waves = [
        rng.uniform(0.1, 0.4, (count, 1))
        / k
        * np.sin(2 * np.pi * (k * hours / DAY + rng.random((count, 1))))
        for k in (1, 2, 3)
    ]
    weekend = rng.uniform(0, 0.4, (count, 1)) * (hours // DAY % 7 > 4)
    drift = rng.normal(0, 0.004, (count, len(hours))).cumsum(axis=1)
    noise = rng.normal(0, 0.05, (count, len(hours)))
    return rng.uniform(1, 100, (count, 1)) * np.exp(sum(waves) - weekend + drift + noise)


def dataset(series: np.ndarray) -> ListDataset:
    return ListDataset([{"start": "2024-01-01", "target": row} for row in series], freq="H")


def error(predictor: Predictor, series: np.ndarray) -> float:
    """The median forecast's absolute error over each series' last day, as a share of the load."""
    medians = [each.quantile(0.5) for each in predictor.predict(dataset(series[:, :-DAY]))]
    return abs(np.array(medians) - series[:, -DAY:]).sum() / series[:, -DAY:].sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeded", action="store_true", help="train a seeded net")
    parser.add_argument("--model", choices=MODELS, default="deepar")
    parser.add_argument("--epochs", type=int, default=10, help=f"of {BATCHES} batches each")
    parser.add_argument("--budget", type=float, default=0.1)
    parser.add_argument("--seed", type=int, default=0)
    args, series = parser.parse_args(), make_series()
    mx.random.seed(args.seed)
    np.random.seed(args.seed)
    logging.disable(logging.WARNING)

    trainer = Trainer(epochs=args.epochs, num_batches_per_epoch=BATCHES)
    estimator = MODELS[args.model](prediction_length=DAY, trainer=trainer)
    if args.seeded:
        build = estimator.create_training_network
        estimator.create_training_network = lambda: gs.convert(build(), args.budget)
    with gs.override_trainer(recipe=gs.Recipe(args.epochs * BATCHES)):  # a stock net is unaffected
        trained = estimator.train_model(dataset(series[:, :-DAY]))

    with tempfile.TemporaryDirectory() as folder:
        trained.predictor.serialize(Path(folder))
        predictor = Predictor.deserialize(Path(folder))
    naive = abs(series[:, -2 * DAY : -DAY] - series[:, -DAY:]).sum() / series[:, -DAY:].sum()
    print(f"error: {error(predictor, series):.4f} (repeating the day before: {naive:.4f})")
    report = gs.summary(trained.trained_net)
    ordinary = sum(row.values for row in report.ordinary)
    print(
        f"values stored: {report.stored_values + ordinary:,} of {report.dense_values + ordinary:,}"
    )


if __name__ == "__main__":
    main()
