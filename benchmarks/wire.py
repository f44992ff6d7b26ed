"""Bytes on the wire in data-parallel training, seeded against stock.

A scheduler, a server and two workers run on 127.0.0.1. The count is the loopback interface's, from
their start to their exit, so nothing else should be using it.
"""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from common import print_table, serve

STEPS = 200


def work(side: str) -> None:
    # In the scheduler and the server, importing MXNet serves until the workers are done.
    import gluon_seeded as gs
    from gluon_seeded.demo.training import lenet

    import mxnet as mx
    from mxnet import autograd, gluon, nd

    net, store = lenet(784, 10), mx.kv.create("dist_sync")
    if side == "seeded":
        gs.convert(net, 0.02)
    net.initialize()
    kind = gs.Trainer if side == "seeded" else gluon.Trainer
    trainer = kind(net.collect_params(), "adam", kvstore=store)
    for _ in range(STEPS):
        with autograd.record():
            loss = net(nd.random.normal(shape=(50, 784))).square().sum()
        loss.backward()
        trainer.step(100)
        nd.waitall()


def run_cluster(side: str, limit: float) -> list[int | None]:
    """The exit status of each process, or None for one that was still running at the limit."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {
        **os.environ,
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(port),
        "DMLC_NUM_SERVER": "1",
        "DMLC_NUM_WORKER": "2",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, __file__, "--child", json.dumps([side])]
    processes = [
        subprocess.Popen(command, env={**environment, "DMLC_ROLE": role}, stdout=subprocess.DEVNULL)
        for role in ("scheduler", "server", "worker", "worker")
    ]
    deadline = time.monotonic() + limit
    try:
        while time.monotonic() < deadline and None in [p.poll() for p in processes]:
            time.sleep(0.1)
        return [p.poll() for p in processes]
    finally:
        for process in processes:
            process.kill()


def loopback_bytes() -> int:
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


if __name__ == "__main__":
    serve(work)
    sent = {}
    for name in ("stock", "seeded"):
        before = loopback_bytes()
        if (statuses := run_cluster(name, 120)) != [0] * 4:
            sys.exit(f"The {name} cluster failed: {statuses}")
        sent[name] = loopback_bytes() - before
    row = [*(f"{n / 1e6:.1f}" for n in sent.values()), f"{sent['stock'] / sent['seeded']:.1f}"]
    print_table(["Stock, MB", "Seeded at 2%, MB", "Ratio"], [row])
