"""Captures functions as CUDA graphs. replay.py decides what to capture, and recorded_graphs.py stands in on the CPU."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


class CudaGraphs:
    """Captures CUDA graphs that share one memory pool. recorded_graphs.py emulates this class on the CPU.

    Destroying a graph frees cuBLAS's workspace for the stream that it was captured on. So these graphs must all be
    dropped together, and later ones get another stream.
    """

    def __init__(self) -> None:
        """Create the memory pool and the CUDA stream that all graphs captured by this object will share."""
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def warm_up(self, work: Callable[[], None]) -> None:
        """Empty torch's CUDA cache, and run `work` twice on the stream that will capture it, with warnings silenced.

        The first run compiles, tunes and loads kernels. The second raises if the work synchronizes with the GPU, which
        would break off a capture and leave CUDA's state in doubt.
        """
        torch.cuda.empty_cache()  # The capture's stream cannot use memory that torch has cached for the current one.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), warnings.catch_warnings(action="ignore"):
            work()
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                self._stream.synchronize()

    def capture(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Capture `work` as a CUDA graph. Return the graph's replay function, and the result of `work`.

        Each replay overwrites the tensors of that result.
        """
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, go on calling CUDA. A failed capture does not restore the stream.
        capturing = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        with torch.cuda.stream(self._stream), capturing:
            result = work()
        return graph.replay, result
