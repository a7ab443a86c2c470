"""Recording work on the device as CUDA graphs, which replay it with one launch."""

from collections.abc import Callable

import torch
from torch import Tensor

from truetune.errors import first_line, lost_gpu

Work = Callable[[], Tensor]


class Uncapturable(RuntimeError):
    """The work cannot be recorded as a graph."""


class GraphRecorder:
    """Records graphs that are dropped together.

    Graphs of one stream share cuBLAS's workspace, and torch frees that as soon as the first is dropped. The others then
    fault. So each recorder has a stream of its own, which also puts its graphs on the right card.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def __call__(self, work: Work) -> Work:
        """Return a function that does what `work` does to the same tensors, and overwrites its last result."""
        work()  # libraries set themselves up outside the graph
        graph = torch.cuda.CUDAGraph()
        usual_stream = torch.cuda.current_stream(self._device)
        try:
            _run_without_waits(work)
            with (
                torch.cuda.device(self._device),  # a server's thread starts on the first card
                torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
            ):
                result = work()
        except RuntimeError as error:
            if lost_gpu(error):
                raise
            raise Uncapturable(first_line(error)) from error
        finally:
            torch.cuda.set_stream(usual_stream)  # after a spoiled capture, torch stays on the graph's

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


def _run_without_waits(work: Work) -> None:
    """Fail here on a wait for the device, which inside a capture would spoil the stream."""
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    finally:
        torch.cuda.set_sync_debug_mode(mode)
