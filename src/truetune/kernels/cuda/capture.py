"""Recording work on the device as CUDA graphs, which replay it with one launch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from truetune.errors import first_line

Work = Callable[[], object]
Pool = Any  # torch's handle, whose type is private


class Uncapturable(RuntimeError):
    """The work cannot be recorded as a graph."""


def capture(stages: Sequence[Work], pool: Pool | None = None) -> list[Work]:
    """Return, for each stage, a function that does to the same tensors what it did. A `pool`'s graphs share memory."""
    for stage in stages:  # libraries set themselves up, and autocast makes its copies, outside the graph
        stage()
    mode = torch.cuda.get_sync_debug_mode()
    stream = torch.cuda.current_stream()
    replays: list[Work] = []
    try:
        torch.cuda.set_sync_debug_mode("error")  # a wait for the device inside a capture would spoil the stream
        for stage in stages:
            stage()
        torch.cuda.set_sync_debug_mode(mode)
        for stage in stages:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                stage()
            replays.append(graph.replay)
    except RuntimeError as error:
        raise Uncapturable(first_line(error)) from error
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.set_stream(stream)  # after a spoiled capture torch stays on its side stream, beside the prefetching
    return replays


def new_pool() -> Pool:
    return torch.cuda.graph_pool_handle()
