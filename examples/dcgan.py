"""A DCGAN that learns to draw scikit-learn's 8x8 digits."""

from __future__ import annotations

import numpy as np
from common import report, start
from sklearn.datasets import load_digits
from tqdm import trange

import gluon_seeded as gs

from mxnet import autograd, gluon, init, nd
from mxnet.gluon import nn
from mxnet.ndarray import NDArray

LATENT, CHANNELS, BATCH = 32, 32, 32


def build_generator() -> nn.HybridSequential:
    net = nn.HybridSequential()
    net.add(
        nn.Conv2DTranspose(2 * CHANNELS, 2, use_bias=False, in_channels=LATENT),  # to 2x2
        nn.BatchNorm(),
        nn.Activation("relu"),
        nn.Conv2DTranspose(CHANNELS, 4, 2, 1, use_bias=False, in_channels=2 * CHANNELS),  # 4x4
        nn.BatchNorm(),
        nn.Activation("relu"),
        nn.Conv2DTranspose(CHANNELS // 2, 4, 2, 1, activation="relu", in_channels=CHANNELS),  # 8x8
        # On some CPUs, stock MXNet cannot train a transposed convolution to a single channel.
        nn.Conv2D(1, 3, 1, 1, activation="tanh", in_channels=CHANNELS // 2),
    )
    return net


def build_discriminator() -> nn.HybridSequential:
    net = nn.HybridSequential()
    net.add(
        nn.Conv2D(CHANNELS, 4, 2, 1, in_channels=1),  # to 4x4
        nn.LeakyReLU(0.2),
        nn.Conv2D(2 * CHANNELS, 4, 2, 1, use_bias=False, in_channels=CHANNELS),  # 2x2
        nn.BatchNorm(),
        nn.LeakyReLU(0.2),
        nn.Conv2D(1, 2, in_channels=2 * CHANNELS),  # one score
    )
    return net


def noise(count: int) -> NDArray:
    return nd.random.normal(shape=(count, LATENT, 1, 1))


def frechet_distance(real: np.ndarray, fake: np.ndarray) -> float:
    """Squared, between Gaussians fitted to the pixels: it sees lost variety as well as noise."""
    real, fake = real.reshape(len(real), -1), fake.reshape(len(fake), -1)
    a, b = np.cov(real.T), np.cov(fake.T)
    overlap = np.sqrt(np.linalg.eigvals(a @ b).real.clip(0)).sum()
    return float(np.square(real.mean(0) - fake.mean(0)).sum() + np.trace(a + b) - 2 * overlap)


def draw(images: np.ndarray) -> str:
    shades = np.array(list(" .+#@"))[np.rint(2 * images[:, 0] + 2).astype(int)]
    return "\n".join("  ".join(map("".join, row)) for row in shades.swapaxes(0, 1))


def main() -> None:
    args = start(__doc__, steps=1000, budget=0.2)
    digits = load_digits().images[:, None] / 8 - 1  # in [-1, 1], as tanh is

    generator, discriminator = build_generator(), build_discriminator()
    trainers = []
    for net in (generator, discriminator):
        if args.seeded:
            gs.convert(net, args.budget)
        net.initialize(init.Normal(0.02))
        net.hybridize()

        params, options = net.collect_params(), {"learning_rate": 1e-3, "beta1": 0.5}
        if args.seeded:
            trainers.append(gs.Trainer(params, "adam", options, recipe=gs.Recipe(args.steps)))
        else:
            trainers.append(gluon.Trainer(params, "adam", options))
    generator_trainer, discriminator_trainer = trainers

    cross_entropy = gluon.loss.SigmoidBinaryCrossEntropyLoss()
    ones, zeros = nd.ones(BATCH), nd.zeros(BATCH)
    for _ in trange(args.steps, desc="DCGAN"):
        real = nd.array(digits[np.random.randint(len(digits), size=BATCH)])
        with autograd.record():
            fake = generator(noise(BATCH))
            loss = cross_entropy(discriminator(real), ones)
            loss = loss + cross_entropy(discriminator(fake.detach()), zeros)
        loss.backward()
        discriminator_trainer.step(BATCH)

        # The same fakes, whose graph is still recorded, now meet the updated discriminator.
        with autograd.record():
            loss = cross_entropy(discriminator(fake), ones)
        loss.backward()
        generator_trainer.step(BATCH)
        nd.waitall()  # or the bar would count steps that MXNet has only queued

    samples = generator(noise(1000)).asnumpy()
    print(draw(samples[:8]))
    distance = frechet_distance(digits, samples)
    collapsed = float(digits.var(axis=0).sum())
    report("Frechet distance", distance, "the mean digit", collapsed, generator, discriminator)


if __name__ == "__main__":
    main()
