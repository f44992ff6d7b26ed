"""The steps of works.py in PyTorch: dense, and with fixed sparse CSR weights."""

from __future__ import annotations

import warnings
from typing import Any, Callable

import numpy as np
import torch
import torch._dynamo  # torch.optim loads it on first use, and that is import too
from torch import Tensor, nn
from torch.nn import functional
from works import RATE, Work, labels

warnings.filterwarnings("ignore", "Sparse")


class _Product(torch.autograd.Function):
    """PyTorch's own backward builds the dense gradient. This takes its sampled product instead."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor, layer: Sparse) -> Tensor:
        ctx.x, ctx.layer = x, layer
        return layer.matrix @ x

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor, None]:
        layer, dy, dx = ctx.layer, dy.contiguous(), None
        if ctx.needs_input_grad[0]:
            torch.index_select(layer.matrix.values(), 0, layer.order, out=layer.turned.values())
            dx = layer.turned @ dy
        return dx, torch.sparse.sampled_addmm(layer.matrix, dy, ctx.x.T, beta=0).values(), None


class Sparse(nn.Module):
    def __init__(self, inputs: int, units: int, share: float) -> None:
        super().__init__()
        count = max(1, round(share * inputs * units))
        flat = torch.from_numpy(
            np.sort(np.random.default_rng(0).choice(inputs * units, count, False))
        )
        rows, cols = flat // inputs, flat % inputs
        self.order = torch.argsort(cols, stable=True)
        self.matrix = _csr(rows, cols, (units, inputs))
        self.turned = _csr(cols[self.order], rows[self.order], (inputs, units))
        self.values, self.bias = (
            nn.Parameter(self.matrix.values()),
            nn.Parameter(torch.zeros(units)),
        )

    def forward(self, x: Tensor) -> Tensor:
        y = _Product.apply(x.flatten(0, -2).T.contiguous(), self.values, self)
        return (y.T + self.bias).reshape(*x.shape[:-1], -1)


def _csr(rows: Tensor, cols: Tensor, shape: tuple[int, int]) -> Tensor:
    starts = torch.searchsorted(rows, torch.arange(shape[0] + 1))
    values = torch.randn(len(rows)) * (shape[0] / len(rows)) ** 0.5
    return torch.sparse_csr_tensor(starts.int(), cols.int(), values, shape)


class SparseConv(nn.Module):
    def __init__(self, inputs: int, units: int, kernel: int, stride: int, share: float) -> None:
        super().__init__()
        self.window, self.product = (
            (kernel, 1, kernel // 2, stride),
            Sparse(inputs * kernel**2, units, share),
        )

    def forward(self, x: Tensor) -> Tensor:
        y = self.product(functional.unfold(x, *self.window).mT).mT
        return y.unflatten(2, (round(y.shape[2] ** 0.5), -1))


class SparseLstm(nn.Module):
    def __init__(self, size: int, share: float) -> None:
        super().__init__()
        self.i2h, self.h2h = Sparse(size, 4 * size, share), Sparse(size, 4 * size, share)

    def forward(self, x: Tensor) -> Tensor:
        hidden, memory, outputs = torch.zeros_like(x[0]), torch.zeros_like(x[0]), []
        for driven in self.i2h(x):
            enter, keep, candidate, leave = (driven + self.h2h(hidden)).chunk(4, 1)
            memory = keep.sigmoid() * memory + enter.sigmoid() * candidate.tanh()
            outputs.append(hidden := leave.sigmoid() * memory.tanh())
        return torch.stack(outputs)


class Apply(nn.Module):
    """A function of some modules and the input."""

    def __init__(self, function: Callable[..., Tensor], *parts: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(*self.parts, x)


def _attend(x: Tensor) -> Tensor:
    q, k, v = x.unflatten(2, (3, 8, -1)).permute(2, 0, 3, 1, 4)
    return (
        functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
    )


def build(work: Work, share: float | None) -> nn.Module:
    chain, relu = nn.Sequential, nn.ReLU()

    def dense(inputs: int, units: int) -> nn.Module:
        return Sparse(inputs, units, share) if share else nn.Linear(inputs, units)

    def conv(inputs: int, units: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
        if share:
            return chain(SparseConv(inputs, units, kernel, stride, share), nn.BatchNorm2d(units))
        layer = nn.Conv2d(inputs, units, kernel, stride, kernel // 2, groups=groups, bias=False)
        return chain(layer, nn.BatchNorm2d(units))

    def residual(*body: nn.Module, skip: nn.Module | None = None) -> nn.Module:
        return Apply(lambda f, g, x: f(x) + g(x), chain(*body), skip or nn.Identity())

    if work.net == "wide":
        return chain(*[part for _ in range(4) for part in (dense(4096, 4096), relu)][:-1])
    if work.net == "tiny":
        return dense(16, 16)
    if work.net == "lenet":
        return chain(dense(784, 300), relu, dense(300, 100), relu, dense(100, 10))
    if work.net == "lstm":
        size = work.shape[2]
        if share:
            return chain(SparseLstm(size, share), SparseLstm(size, share))
        return Apply(lambda lstm, x: lstm(x)[0], nn.LSTM(size, size, 2))
    if work.net == "convnet":
        stages = [chain(nn.Conv2d(a, b, 5), relu, nn.MaxPool2d(2)) for a, b in ((1, 16), (16, 32))]
        return chain(*stages, nn.Flatten(), dense(512, 256), relu, dense(256, 10))
    net = chain()
    if work.net.endswith("transformer"):
        for _ in range(4):
            net.append(
                residual(nn.LayerNorm(512), dense(512, 1536), Apply(_attend), dense(512, 512))
            )
            net.append(residual(nn.LayerNorm(512), dense(512, 2048), relu, dense(2048, 512)))
        return net
    if work.net == "resnet50":
        net.extend([conv(3, 64, 7, 2), relu, nn.MaxPool2d(3, 2, 1)])
        sizes = [64, *[256] * 3, *[512] * 4, *[1024] * 6, *[2048] * 3]
        for a, b in zip(sizes, sizes[1:]):
            thin, stride = b // 4, 2 if b == 2 * a else 1
            body = conv(a, thin, 1, stride), relu, conv(thin, thin, 3), relu, conv(thin, b, 1)
            net.extend([residual(*body, skip=conv(a, b, 1, stride) if a < b else None), relu])
    elif work.net in ("resnet", "resnet20"):
        if work.net == "resnet":
            net.extend([conv(3, 64, 7, 2), relu, nn.MaxPool2d(3, 2, 1)])
            sizes = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        else:
            net.append(conv(3, 16, 3)[0])  # the model zoo's has no BatchNorm here
            sizes = [*[16] * 4, *[32] * 3, *[64] * 3]
        for a, b in zip(sizes, sizes[1:]):
            skip = conv(a, b, 1, 2) if a < b else None
            net.extend([residual(conv(a, b, 3, b // a), relu, conv(b, b, 3), skip=skip), relu])
    else:
        net.extend([conv(3, 32, 3, 2), relu := nn.ReLU6()])
        sizes = [32, 16, *[24] * 2, *[32] * 3, *[64] * 4, *[96] * 3, *[160] * 3, 320]
        for n, (a, b) in enumerate(zip(sizes, sizes[1:])):
            wide, stride = a * (6 if n else 1), 2 if n in (1, 3, 6, 13) else 1
            body = conv(a, wide, 1), relu, conv(wide, wide, 3, stride, wide), relu, conv(wide, b, 1)
            net.append(residual(*body) if a == b else chain(*body))
        net.extend([conv(320, b := 1280, 1), relu])
    return chain(net, nn.AdaptiveAvgPool2d(1), nn.Flatten(), dense(b, 10))


def torch_step(work: Work, side: str, x: np.ndarray) -> Callable[[], object]:
    inputs, targets = torch.from_numpy(x), torch.from_numpy(labels(work)).flatten()
    net = build(work, work.budget if side == "csr" else None)
    if not work.train:
        return torch.no_grad()(lambda: net(inputs))
    optimizer = torch.optim.Adam(net.parameters(), RATE, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        functional.cross_entropy(net(inputs).flatten(0, -2), targets).backward()
        optimizer.step()

    return step
