# mypy: allow-untyped-defs, allow-incomplete-defs
"""Log-softmax and top-k in two stages: within tiles of the vocabulary, then of the tiles.

Only the few logprobs that are asked for are written. The tiles are the same for any number of rows,
so a row's sums have one order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.ops.logprobs import LogprobTensors
from minidsv4.kernels.sizes import cdiv, next_power_of_2
from minidsv4.kernels.triton.launch import launch, pdl_wait

INF = tl.constexpr(float("inf"))
BLOCK_VOCAB = tl.constexpr(2048)


@triton.jit
def _load_tile(row_ptr, tile, vocab_size):
    token_ids = tile * BLOCK_VOCAB + tl.arange(0, BLOCK_VOCAB)
    return token_ids, tl.load(row_ptr + token_ids, token_ids < vocab_size, -INF)


# An aligned row would get wider loads, and so another order of its sum.
@triton.jit(do_not_specialize=["stride_logits"], do_not_specialize_on_alignment=["logits_ptr"])
def tile_softmax_kernel(logits_ptr, stride_logits, vocab_size, tile_maxes_ptr, tile_sums_ptr):
    """Grid (rows, vocabulary tiles). A tile's largest logit, and its Σ exp(logit - largest)."""
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    tile = tl.program_id(1)
    logits = _load_tile(logits_ptr + row * stride_logits, tile, vocab_size)[1]
    tile_max = tl.max(logits, 0)
    place = row * tl.num_programs(1) + tile
    tl.store(tile_maxes_ptr + place, tile_max)
    tl.store(tile_sums_ptr + place, tl.sum(tl.exp(logits - tile_max), 0))


@triton.jit(
    do_not_specialize=["stride_logits", "num_top"],
    do_not_specialize_on_alignment=["logits_ptr", "token_ids_ptr"],
)
def logprobs_kernel(
    logits_ptr,
    stride_logits,
    vocab_size,
    tile_maxes_ptr,
    tile_sums_ptr,
    token_ids_ptr,
    num_top,
    logprobs_ptr,
    top_token_ids_ptr,
    top_logprobs_ptr,
    NUM_TILES: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
):
    """Grid (rows). Each alternative comes from the tile whose best remaining logit is largest."""
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * stride_logits
    tiles = tl.arange(0, BLOCK_TILES)
    tile_maxes = tl.load(tile_maxes_ptr + row * NUM_TILES + tiles, tiles < NUM_TILES, -INF)
    tile_sums = tl.load(tile_sums_ptr + row * NUM_TILES + tiles, tiles < NUM_TILES, 0)
    row_max = tl.max(tile_maxes, 0)
    log_sum = tl.log(tl.sum(tile_sums * tl.exp(tile_maxes - row_max), 0))
    token_logit = tl.load(logits_ptr + tl.load(token_ids_ptr + row))
    tl.store(logprobs_ptr + row, token_logit - row_max - log_sum)

    previous_logit = tl.full((), INF, tl.float32)
    previous_token = tl.full((), -1, tl.int32)
    for rank in range(num_top):
        best_logit, best_tile = tl.max(tile_maxes, 0, return_indices=True)
        token_ids, logits = _load_tile(logits_ptr, best_tile, vocab_size)
        is_best = logits == best_logit
        last_taken = tl.where(best_logit == previous_logit, previous_token, -1)  # of equal logits
        token = tl.min(tl.where(is_best & (token_ids > last_taken), token_ids, vocab_size), 0)
        token = tl.minimum(token, vocab_size - 1)  # even for a row of NaN
        tl.store(top_token_ids_ptr + row * num_top + rank, token)
        tl.store(top_logprobs_ptr + row * num_top + rank, best_logit - row_max - log_sum)

        remains = (logits < best_logit) | (is_best & (token_ids > token))
        best_remaining = tl.max(tl.where(remains, logits, -INF), 0)
        tile_maxes = tl.where(tiles == best_tile, best_remaining, tile_maxes)
        previous_logit = best_logit
        previous_token = token


def compute_logprobs(logits: Tensor, token_ids: Tensor, num_top: int) -> LogprobTensors:
    num_rows, vocab_size = logits.shape
    num_tiles = cdiv(vocab_size, BLOCK_VOCAB.value)
    tile_maxes = logits.new_empty(num_rows, num_tiles)
    tile_sums = torch.empty_like(tile_maxes)
    out = LogprobTensors(
        logprobs=logits.new_empty(num_rows),
        top_token_ids=token_ids.new_empty(num_rows, num_top),
        top_logprobs=logits.new_empty(num_rows, num_top),
    )
    launch(
        tile_softmax_kernel,
        (num_rows, num_tiles),
        logits_ptr=logits,
        stride_logits=logits.stride(0),
        vocab_size=vocab_size,
        tile_maxes_ptr=tile_maxes,
        tile_sums_ptr=tile_sums,
    )
    launch(
        logprobs_kernel,
        (num_rows,),
        logits_ptr=logits,
        stride_logits=logits.stride(0),
        vocab_size=vocab_size,
        tile_maxes_ptr=tile_maxes,
        tile_sums_ptr=tile_sums,
        token_ids_ptr=token_ids,
        num_top=num_top,
        logprobs_ptr=out.logprobs,
        top_token_ids_ptr=out.top_token_ids,
        top_logprobs_ptr=out.top_logprobs,
        NUM_TILES=num_tiles,
        BLOCK_TILES=next_power_of_2(num_tiles),
    )
    return out
