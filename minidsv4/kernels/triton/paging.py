# mypy: allow-untyped-defs, allow-incomplete-defs
"""The walk through a page table."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.ops.paging import PageTable
from minidsv4.kernels.sizes import cdiv
from minidsv4.kernels.triton.launch import launch, pdl_wait


@triton.jit
def find_slots(
    items,
    mask,
    pages_ptr,
    max_pages,
    request,
    PAGE_SIZE: tl.constexpr,
    SLOTS_PER_PAGE: tl.constexpr,
):
    """The int32 slots of one request's items; -1 if masked, negative or without a page."""
    mask = mask & (items >= 0)
    request_pages_ptr = pages_ptr + request.to(tl.int64) * max_pages
    pages = tl.load(request_pages_ptr + tl.minimum(items // PAGE_SIZE, max_pages - 1), mask, 0)
    slots = pages * SLOTS_PER_PAGE + items % PAGE_SIZE % SLOTS_PER_PAGE
    return tl.where(pages > 0, slots, -1).to(tl.int32)


@triton.jit(
    do_not_specialize=["num_items", "max_pages", "missing"],
    do_not_specialize_on_alignment=["pages_ptr", "request_indices_ptr"],
)
def lookup_slots_kernel(
    items_ptr,
    num_items,
    pages_ptr,
    max_pages,
    request_indices_ptr,
    missing,
    out_ptr,
    PAGE_SIZE: tl.constexpr,
    SLOTS_PER_PAGE: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Grid (rows, item tiles). A program owns BLOCK_N items of one row: one for each thread."""
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = offs_n < num_items
    items = tl.load(items_ptr + row * num_items + offs_n, mask, -1)
    request = tl.load(request_indices_ptr + row)
    slots = find_slots(items, mask, pages_ptr, max_pages, request, PAGE_SIZE, SLOTS_PER_PAGE)
    tl.store(out_ptr + row * num_items + offs_n, tl.where(slots < 0, missing, slots), mask)


def lookup_slots(items: Tensor, page_table: PageTable, missing: int = -1) -> Tensor:
    num_rows, num_items = items.shape
    block_n = 128
    out = items.new_empty(num_rows, num_items, dtype=torch.int32)
    if num_items:
        launch(
            lookup_slots_kernel,
            (num_rows, cdiv(num_items, block_n)),
            items_ptr=items.contiguous(),
            num_items=num_items,
            pages_ptr=page_table.pages,
            max_pages=page_table.pages.shape[1],
            request_indices_ptr=page_table.request_indices.contiguous(),
            missing=missing,
            out_ptr=out,
            PAGE_SIZE=page_table.page_size,
            SLOTS_PER_PAGE=page_table.slots_per_page,
            BLOCK_N=block_n,
        )
    return out


@triton.jit(
    do_not_specialize=["width", "max_pages"],
    do_not_specialize_on_alignment=["pages_ptr", "request_indices_ptr"],
)
def lookup_window_kernel(
    last_ptr,
    width,
    pages_ptr,
    max_pages,
    request_indices_ptr,
    first_by_request_ptr,
    out_ptr,
    PAGE_SIZE: tl.constexpr,
    SLOTS_PER_PAGE: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Grid (rows, item tiles), as `lookup_slots_kernel`."""
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    request = tl.load(request_indices_ptr + row)
    items = tl.load(last_ptr + row) + 1 - width + offs_n
    mask = offs_n < width
    if first_by_request_ptr is not None:
        mask &= items >= tl.load(first_by_request_ptr + request)
    slots = find_slots(items, mask, pages_ptr, max_pages, request, PAGE_SIZE, SLOTS_PER_PAGE)
    tl.store(out_ptr + row * width + offs_n, slots, offs_n < width)


def lookup_window(
    last: Tensor, width: int, page_table: PageTable, first_by_request: Tensor | None = None
) -> Tensor:
    block_n = 128
    out = last.new_empty(len(last), width, dtype=torch.int32)
    launch(
        lookup_window_kernel,
        (len(last), cdiv(width, block_n)),
        last_ptr=last,
        width=width,
        pages_ptr=page_table.pages,
        max_pages=page_table.pages.shape[1],
        request_indices_ptr=page_table.request_indices,
        first_by_request_ptr=first_by_request,
        out_ptr=out,
        PAGE_SIZE=page_table.page_size,
        SLOTS_PER_PAGE=page_table.slots_per_page,
        BLOCK_N=block_n,
    )
    return out
