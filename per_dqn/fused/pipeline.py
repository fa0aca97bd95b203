"""The passes from a graph to LLVM's text, in order. Their result is plain data, and is cached."""

import hashlib
import json
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from per_dqn.fused import machine, passes
from per_dqn.fused.graph import Node
from per_dqn.fused.kernels import Buffer, Kernel, listing
from per_dqn.fused.loops import Loops
from per_dqn.fused.lowering import lower

# A function's number among the texts, and for each of its pointers a buffer's number and an offset.
Call = tuple[int, list[tuple[int, int]]]

_SOURCES = sorted(Path(__file__).parent.glob("[!.]*.py"))
_COMPILER = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()


def plan(nodes: Sequence[Node], threads: int) -> tuple[dict[str, Any], list[Buffer]]:
    """The plan, and the graph's buffers. The program's own memory is the buffer after those."""
    buffers = list(dict.fromkeys(node.attr for node in nodes if isinstance(node.attr, Buffer)))
    numbers: dict[Any, int] = {each: number for number, each in enumerate([*buffers, *nodes])}
    rows = [
        (x.op, x.shape, x.dtype, [numbers[arg] for arg in x.args], numbers.get(x.attr, (x.attr,)))
        for x in nodes
    ]
    description = f"{_COMPILER} {machine.LANES} {threads} {rows}"
    made = machine.cached(
        description, lambda _: json.dumps(_plan(nodes, buffers, threads)).encode()
    )
    return json.loads(made), buffers


def _plan(nodes: Sequence[Node], buffers: list[Buffer], threads: int) -> dict[str, Any]:
    kernels = [passes.coalesce(kernel) for kernel in passes.merge(lower(nodes))]
    steps = [passes.share(kernel, threads) for kernel in kernels]
    spans = passes.lay_out(steps, buffers)
    starts = {buffer: (number, 0) for number, buffer in enumerate(buffers)}
    starts |= {buffer: (len(buffers), span.start) for buffer, span in spans.items() if span}
    texts: dict[str, int] = {}

    def call(kernel: Kernel) -> Call:
        function = Loops(kernel, unstored=spans.keys() - starts.keys())
        places = [
            (*starts[buffer], offset * buffer.itemsize) for buffer, offset in function.pointers
        ]
        pointers = [(number, start + offset) for number, start, offset in places]
        return texts.setdefault(function.text(), len(texts)), pointers

    stages = []  # Each is a list of calls for every thread. Neighbours for one thread are joined.
    for is_shared, group in groupby(steps, lambda step: len(step) > 1):
        run = list(group)
        joined = run if is_shared else [[[kernel for (own,) in run for kernel in own]]]
        stages += [[list(map(call, own)) for own in step] for step in joined]
    size = max((span.stop for span in spans.values() if span), default=0)
    return {"stages": stages, "texts": list(texts), "bytes": size, "listing": listing(kernels)}
