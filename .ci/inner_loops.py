"""Read Arm's disassembly, and count the instructions in the fullest inner loop of each kernel."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator

KERNELS = {
    "matmul_task": "Tiled product",
    "matmul_transposed_task": "Tiled product, transposed",
    "long_task": "Tiled product of a long batch",
    "skipping_task": "Skipping product",
    "thin_task": "Product with a few examples",
    "streamed_few_task": "The same, on a base in a file",
    "attend_task": "Attention",
    "outer_task": "Gradient tile",
    "sparse_matmul_task": "Sparse product",
    "sparse_transposed_task": "Sparse product, transposed",
    "sampled_task": "Slice gradient",
    "add_tiles": "Direct product",
    "sample_tiles": "Direct slice gradient",
    "winograd_task": "Winograd's product",
    "winograd_outer_task": "Winograd's gradient",
    "depthwise_task": "Depthwise",
}


def inner_loops(listing: str) -> Iterator[list[str]]:
    """The stretches from a backward branch's target to that branch, with no other such branch."""
    code = re.findall(r"^ +([0-9a-f]+):\s+(.*)", listing, re.MULTILINE)
    numbers, last = {address: n for n, (address, _) in enumerate(code)}, -1
    for n, (_, text) in enumerate(code):
        branch = re.match(r"(?:b|b\.\w+|[ct]bn?z)\s.*?([0-9a-f]+) <", text)
        if branch and (start := numbers.get(branch[1], n + 1)) <= n:
            if start > last:
                yield [text for _, text in code[start : n + 1]]
            last = n


def multiplications(loop: list[str]) -> int:
    return sum(bool(re.match(r"fm(la|ul)\s+v\d+\.4s", text)) for text in loop)


def spills(loop: list[str]) -> int:
    return sum(bool(re.match(r"(ld|st)\w+\s+q\d.*\[sp", text)) for text in loop)


if __name__ == "__main__":
    functions = dict(re.findall(r"<(\w+)[\w.]*>:\n(.*?)\n\n", sys.stdin.read(), re.DOTALL))
    print("| Inner loop | Instructions | Vector multiplications | Vector spills |")
    print("| --- | --- | --- | --- |")
    loops = [max(inner_loops(functions[name]), key=multiplications) for name in KERNELS]
    for title, loop in zip(KERNELS.values(), loops):
        print(f"| {title} | {len(loop)} | {multiplications(loop)} | {spills(loop)} |")
    if any(spills(loop) or not multiplications(loop) for loop in loops):
        sys.exit("an inner loop keeps vectors on the stack, or has none")
