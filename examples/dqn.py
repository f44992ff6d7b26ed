"""A DQN that balances a pole on a cart, with a replay buffer and a target network."""

from __future__ import annotations

from typing import Callable

import numpy as np
from common import report, start
from tqdm import trange

import gluon_seeded as gs

from mxnet import autograd, gluon, init, lr_scheduler, nd
from mxnet.gluon import nn

WIDTH, BATCH, CARTS, MEMORY = 128, 128, 16, 50_000
RATE, DISCOUNT, TARGET_INTERVAL, EPISODE = 2e-3, 0.98, 20, 500


class CartPoles:
    """Many carts at once, each pushed left (0) or right (1) to keep its pole upright."""

    def __init__(self, count: int) -> None:
        self.state = np.zeros((count, 4))  # position, speed, angle, spin
        self.reset(np.ones(count, bool))

    def reset(self, which: np.ndarray) -> None:
        self.state[which] = np.random.uniform(-0.05, 0.05, (which.sum(), 4))

    def observe(self) -> np.ndarray:
        return self.state / (2.4, 2.0, 0.21, 2.0)  # so that each is about 1 at its limit

    def step(self, actions: np.ndarray) -> np.ndarray:
        """Advance by 20 ms, and say which poles fell or left the track."""
        gravity, force, mass, pole_mass, half_length = 9.8, 10.0, 1.1, 0.1, 0.5
        _, speed, angle, spin = self.state.T
        sin, cos, moment = np.sin(angle), np.cos(angle), pole_mass * half_length
        push = (force * (2 * actions - 1) + moment * spin**2 * sin) / mass
        turn = (gravity * sin - push * cos) / (4 / 3 * half_length - moment * cos**2 / mass)
        self.state += 0.02 * np.stack([speed, push - moment * turn * cos / mass, spin, turn], 1)
        return (np.abs(self.observe()[:, [0, 2]]) > 1).any(axis=1)


def build() -> nn.HybridSequential:
    net = nn.HybridSequential()
    net.add(
        nn.Dense(WIDTH, "relu", in_units=4),
        nn.Dense(WIDTH, "relu", in_units=WIDTH),
        nn.Dense(2, in_units=WIDTH),
    )
    return net


def copy_parameters(source: gluon.Block, target: gluon.Block) -> None:
    for old, new in zip(target.collect_params().values(), source.collect_params().values()):
        old.set_data(new.data())


def best_actions(net: gluon.Block, observations: np.ndarray) -> np.ndarray:
    return net(nd.array(observations)).asnumpy().argmax(axis=1)


def random_actions(observations: np.ndarray) -> np.ndarray:
    return np.random.randint(2, size=len(observations))


def episode_length(policy: Callable[[np.ndarray], np.ndarray], episodes: int = 50) -> float:
    carts, upright, total = CartPoles(episodes), np.ones(episodes, bool), 0
    for _ in range(EPISODE):
        total += upright.sum()
        upright &= ~carts.step(policy(carts.observe()))
        if not upright.any():
            break
    return total / episodes


def main() -> None:
    args = start(__doc__, steps=2500, budget=0.1)

    net, target = build(), build()
    for each in (net, target):
        if args.seeded:
            gs.convert(each, args.budget)
        each.initialize(init.Xavier())
        each.hybridize()
    # The two nets have different seeds, so values alone cannot make one equal to the other.
    synchronize = gs.copy_weights if args.seeded else copy_parameters

    params = net.collect_params()
    schedule = lr_scheduler.CosineScheduler(args.steps, RATE)
    options = {"learning_rate": RATE, "lr_scheduler": schedule}
    if args.seeded:
        trainer = gs.Trainer(params, "adam", options, recipe=gs.Recipe(args.steps))
    else:
        trainer = gluon.Trainer(params, "adam", options)

    huber = gluon.loss.HuberLoss(rho=0.1)
    carts = CartPoles(CARTS)
    fields = [("before", "f4", 4), ("action", "f4"), ("after", "f4", 4), ("fell", "f4")]
    memory = np.zeros(MEMORY, fields)
    for step in trange(args.steps, desc="DQN"):
        if step % TARGET_INTERVAL == 0:
            synchronize(net, target)

        before = carts.observe()
        explore = np.random.rand(CARTS) < max(0.1, 1 - 3 * step / args.steps)
        actions = np.where(explore, random_actions(before), best_actions(net, before))
        fell = carts.step(actions)
        slots = (step * CARTS + np.arange(CARTS)) % MEMORY
        memory[slots] = list(zip(before, actions, carts.observe(), fell))
        carts.reset(fell)

        batch = memory[np.random.randint(min((step + 1) * CARTS, MEMORY), size=BATCH)]
        before, actions, after, fell = (nd.array(batch[name]) for name in batch.dtype.names)
        # The only reward is -1 for a fall, so values stay small and start near their goal.
        goal = DISCOUNT * (1 - fell) * target(after).max(axis=1).clip(-1, 0) - fell
        with autograd.record():
            loss = huber(net(before).pick(actions), goal)
        loss.backward()
        trainer.step(BATCH)

    length = episode_length(lambda observations: best_actions(net, observations))
    chance = episode_length(random_actions)
    report(f"steps balanced, of {EPISODE}", length, "random pushes", chance, net)


if __name__ == "__main__":
    main()
