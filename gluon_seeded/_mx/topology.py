"""The shape of a recorded graph, which MXNet shows only as a Symbol.

It names an operator's node "node_N", in the order of recording, an array that has a gradient
attached "varN", and any other input "nullN". It records no operator whose inputs all lack a name.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from mxnet import Context, autograd, nd, symbol
from mxnet.base import _LIB, MXNetError, check_call


def name_of(array: nd.NDArray) -> str | None:
    """That of the node that made an array, or None if the array is in no graph."""
    handle, name, found = ctypes.c_void_p(), ctypes.c_char_p(), ctypes.c_int()
    if _LIB.MXAutogradGetSymbol(array.handle, ctypes.byref(handle)):
        return None
    _LIB.MXSymbolGetName(handle, ctypes.byref(name), ctypes.byref(found))
    _LIB.MXSymbolFree(handle)
    return (name.value or b"").decode()


def producer(array: nd.NDArray) -> tuple[str, str]:
    """The operator that made an array of the graph, and which of its results that is."""
    entry = autograd.get_symbol(array)
    return entry.attr("op_name"), entry.attr("_value_index")


def derives_from(array: nd.NDArray, sources: Collection[str | None], by: Collection[str]) -> bool:
    """Whether an array is one of these nodes', or comes from them alone by a few such operators."""

    def follows(entry: symbol.Symbol, steps: int) -> bool:
        if entry.name in sources:
            return True
        is_allowed = steps > 0 and entry.attr("op_name") in by
        return is_allowed and all(follows(child, steps - 1) for child in entry.get_children())

    return name_of(array) is not None and follows(autograd.get_symbol(array), 3)


def is_leaf(name: str) -> bool:
    return not name.startswith("node_")


def serial(name: str | None) -> int:
    """A node's place in the order of recording. A leaf is older than any."""
    found = re.match(r"node_(\d+)", name or "")
    return int(found[1]) if found else -1


def now() -> int:
    """While recording: a serial that only nodes that are still to come will pass."""
    return serial(name_of(_with_a_variable(nd.empty(1))))


def anchor(ctx: Context) -> nd.NDArray:
    """While recording: an input that needs no gradient, for a node that has no other."""
    _with_a_variable(array := nd.empty(1, ctx))
    return array


def _with_a_variable(array: nd.NDArray) -> nd.NDArray:
    variable = nd.empty(1, array.ctx)
    autograd.mark_variables([variable], [nd.empty(1, array.ctx)])
    return nd.elemwise_add(variable, array)


def has_variables(array: nd.NDArray) -> bool:
    """Whether a backward from this array would find any gradient to fill."""
    return name_of(array) is not None and needs_gradient(autograd.get_symbol(array))


def needs_gradient(entry: symbol.Symbol) -> bool:
    return any(name.startswith("var") for name in entry.list_inputs())


def entry_of(array: nd.NDArray) -> str | None:
    """Unlike `name_of`, this tells one result of a node from another."""
    return autograd.get_symbol(array).list_outputs()[0] if name_of(array) else None


def older_sources(results: Sequence[nd.NDArray], since: int) -> dict[str, list[symbol.Symbol]]:
    """By `entry_of`, each reading of an older array by the nodes after `since` that made these."""
    queue, seen = [autograd.get_symbol(array) for array in results], set()
    found: dict[str, list[symbol.Symbol]] = {}
    while queue:
        if (node := queue.pop()).name in seen:
            continue
        seen.add(node.name)
        children = node.get_children()
        for number, entry in enumerate([] if children is None else children.list_outputs()):
            if serial(entry) <= since:
                found.setdefault(entry, []).append(children[number])
            else:
                queue.append(children[number])
    return found


class Topology(NamedTuple):
    """All that a backward pass starts from or can reach. Each node comes after its inputs."""

    names: list[str]
    inputs: list[list[int]]
    heads: list[int]

    @classmethod
    def of(cls, handles: Sequence[int]) -> Topology:
        """From the handles of the pass's heads."""
        heads = []
        for handle in handles:
            with contextlib.suppress(MXNetError):  # the pass itself will complain
                found = ctypes.c_void_p()
                check_call(_LIB.MXAutogradGetSymbol(ctypes.c_void_p(handle), ctypes.byref(found)))
                heads.append(symbol.Symbol(found))
        if not heads:
            return cls([], [], [])
        graph = json.loads(symbol.Group(heads).tojson(remove_amp_cast=False))
        return cls(
            [node["name"] for node in graph["nodes"]],
            [[entry[0] for entry in node["inputs"]] for node in graph["nodes"]],
            [entry[0] for entry in graph["heads"]],
        )

    def bypassed(self, fences: Sequence[tuple[Collection[str], Collection[str]]]) -> Iterator[int]:
        """Which pairs of (nodes, their gates) have a way from a node to a head past the gates."""
        sources: dict[str, int] = {}
        gates: dict[str, int] = {}
        for number, pair in enumerate(fences):
            for table, names in zip((sources, gates), pair):
                table.update({name: table.get(name, 0) | 1 << number for name in names})
        masks: list[int] = []  # for each node, a bit for each fence that it is inside of
        for name, inputs in zip(self.names, self.inputs):
            mask = sources.get(name, 0)
            for number in inputs:
                mask |= masks[number]
            masks.append(mask & ~gates.get(name, 0))
        return (n for n in range(len(fences)) if any(masks[head] >> n & 1 for head in self.heads))

    def backward_order(self) -> dict[str, int]:
        """Each node's turn in MXNet's backward: depth first, from each variable to the heads."""
        readers: list[list[int]] = [[] for _ in self.names]
        for number, inputs in enumerate(self.inputs):
            for source in inputs:
                readers[source].append(number)
        turns: dict[str, int] = {}
        stack = [n for n, name in enumerate(self.names) if name.startswith("var")][::-1]
        while stack:
            if readers[stack[-1]]:
                stack.append(readers[stack[-1]].pop())
            else:
                turns.setdefault(self.names[stack.pop()], len(turns))
        return turns
