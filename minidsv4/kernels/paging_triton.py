# mypy: allow-untyped-defs, allow-incomplete-defs
import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.launch_triton import begin, cdiv, launch
from minidsv4.kernels.paging import PageMap


@triton.jit
def slots_of(item, wanted, table, columns, request, SIZE: tl.constexpr, SLOTS: tl.constexpr):
    wanted = wanted & (item >= 0)
    page = tl.load(
        table + request.to(tl.int64) * columns + tl.minimum(item // SIZE, columns - 1), wanted, 0
    )
    return tl.where(page > 0, page * SLOTS + item % SIZE % SLOTS, -1).to(tl.int32)


@triton.jit(
    do_not_specialize=["count", "columns"], do_not_specialize_on_alignment=["table", "request"]
)
def _lookup(items, count, table, columns, request, out, SIZE: tl.constexpr, SLOTS: tl.constexpr):
    row, index = begin(), tl.program_id(1) * 128 + tl.arange(0, 128)
    item = tl.load(items + row * count + index, index < count, -1)
    slot = slots_of(item, index < count, table, columns, tl.load(request + row), SIZE, SLOTS)
    tl.store(out + row * count + index, slot, index < count)


def lookup(items: Tensor, pages: PageMap) -> Tensor:
    (rows, count), out = items.shape, items.new_empty(items.shape, dtype=torch.int32)
    if count:
        arguments = (
            pages.table,
            pages.table.shape[1],
            pages.request.contiguous(),
            out,
            pages.size,
            pages.slots,
        )
        launch(_lookup, (rows, cdiv(count, 128)), items.contiguous(), count, *arguments)
    return out
