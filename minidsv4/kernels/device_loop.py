"""A loop whose number of passes only the device knows. In a CUDA graph it is a `while` node."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from minidsv4.kernels.cuda.compiler import checked

# Only a kernel can tell a `while` node whether to go on. The driver compiles this one for any GPU.
SET_CONDITION_PTX = b"""
.version 8.3
.target sm_80
.address_size 64
.extern .func cudaGraphSetConditional(.param .b64 handle, .param .b32 value);
.visible .entry set_condition(.param .u64 handle_param, .param .u64 address_param) {
    .reg .b64 handle, address;
    .reg .b32 value;
    .param .b64 handle_argument;
    .param .b32 value_argument;
    ld.param.u64 handle, [handle_param];
    ld.param.u64 address, [address_param];
    ld.u32 value, [address];
    st.param.b64 [handle_argument], handle;
    st.param.b32 [value_argument], value;
    call.uni cudaGraphSetConditional, (handle_argument, value_argument);
    ret;
}
\0"""


def repeat_while(remaining: Tensor, max_passes: int, body: Callable[[], None]) -> None:
    """Run `body` until it has brought `remaining`, an int32 scalar, down to zero.

    Outside a graph, to ask would be to wait for the device. There it runs `max_passes` times, so a
    pass with nothing left must do no harm. No tensor that `body` allocates may outlive its pass.
    """
    if remaining.is_cuda:
        recorder = _recorder()  # made in the warm-up, since a capture must not load a module
        if max_passes > 1 and torch.cuda.is_current_stream_capturing():
            recorder.record(remaining, body)
            return
    for _ in range(max_passes):
        body()


class _LoopRecorder:
    """A loop's body is a graph of its own, which a second stream captures.

    PyTorch gives the outer graph's memory only to the outer capture. So all bodies share one more
    pool, which is safe because no two of them run at once.
    """

    def __init__(self) -> None:
        from cuda.bindings import driver

        self.driver = driver
        module = checked(driver.cuModuleLoadData(SET_CONDITION_PTX))
        self.set_condition = checked(driver.cuModuleGetFunction(module, b"set_condition"))
        # PyTorch hands out a few streams in turn, so one of its own might be the capturing one.
        self.stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.memory_pool = torch.cuda.MemPool()

    def record(self, remaining: Tensor, body: Callable[[], None]) -> None:
        driver = self.driver
        outer_stream = torch.cuda.current_stream().cuda_stream
        graph, _ = self._capture_info(outer_stream)
        context = checked(driver.cuCtxGetCurrent())
        condition = checked(driver.cuGraphConditionalHandleCreate(graph, context, 0, 0))
        self._set(condition, remaining, outer_stream)

        params = driver.CUgraphNodeParams()
        params.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        params.conditional.type = driver.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE
        params.conditional.handle = condition
        params.conditional.ctx = context
        params.conditional.size = 1
        _, last_nodes = self._capture_info(outer_stream)
        loop = checked(driver.cuGraphAddNode(graph, last_nodes, None, len(last_nodes), params))
        flags = driver.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
        checked(driver.cuStreamUpdateCaptureDependencies(outer_stream, [loop], None, 1, flags))

        body_graph = params.conditional.phGraph_out[0]
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        checked(driver.cuStreamBeginCaptureToGraph(self.stream, body_graph, None, None, 0, mode))
        try:
            with (
                torch.cuda.stream(torch.cuda.ExternalStream(int(self.stream))),
                torch.cuda.use_mem_pool(self.memory_pool),
            ):
                body()
            self._set(condition, remaining, self.stream)
        finally:
            checked(driver.cuStreamEndCapture(self.stream))

    def _capture_info(self, stream: int) -> tuple[Any, list[Any]]:
        """The graph that the stream is capturing, and the nodes that its next work will follow."""
        status, _, _, graph, last_nodes, *_ = self.driver.cuStreamGetCaptureInfo(stream)
        checked((status,))
        return graph, last_nodes

    def _set(self, condition: Any, remaining: Tensor, stream: Any) -> None:
        args = (int(condition), remaining.data_ptr()), (ctypes.c_uint64, ctypes.c_void_p)
        one_thread = (1, 1, 1, 1, 1, 1)  # the grid, then the block
        checked(self.driver.cuLaunchKernel(self.set_condition, *one_thread, 0, stream, args, 0))


@functools.cache
def _recorder() -> _LoopRecorder:
    return _LoopRecorder()
