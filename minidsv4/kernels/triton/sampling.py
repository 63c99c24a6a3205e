# mypy: allow-untyped-defs, allow-incomplete-defs
"""Gumbel-max sampling, as an argmax in two stages: within tiles of the vocabulary, then of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.sizes import cdiv, next_power_of_2
from minidsv4.kernels.triton.launch import launch, pdl_wait

BLOCK_VOCAB = 2048


@triton.jit
def _hash32(x):
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16


@triton.jit
def _gumbel_noise(seed, position, token_ids):
    row_hash = _hash32(seed.to(tl.uint32) ^ _hash32((position + 1).to(tl.uint32)))
    token_hash = _hash32(token_ids.to(tl.uint32) ^ row_hash)
    bits = _hash32(token_hash + _hash32((seed >> 32).to(tl.uint32) ^ row_hash))
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log(1 - u), by its series where 1 - u would lose digits.
    series = u * (1 + u * (0.5 + u * (1 / 3 + u * 0.25)))
    exponential = tl.where(u < 0.02, series, -tl.log(1 - u))
    return -tl.log(exponential)


@triton.jit(do_not_specialize_on_alignment=["request_indices_ptr", "positions_ptr"])
def gumbel_argmax_kernel(
    logits_ptr,
    stride_logits,
    vocab_size,
    temperature_ptr,
    stride_temperature,
    seeds_ptr,
    request_indices_ptr,  # given if the temperatures and seeds are by request
    positions_ptr,
    position_offset,
    tile_scores_ptr,
    tile_tokens_ptr,
    BLOCK_VOCAB: tl.constexpr,
):
    """Grid (rows, vocabulary tiles), so that the hashing of even one row spreads over the GPU."""
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    tile = tl.program_id(1)
    token_ids = tile * BLOCK_VOCAB + tl.arange(0, BLOCK_VOCAB)
    request = row
    if request_indices_ptr is not None:
        request = tl.load(request_indices_ptr + row)
    temperature = tl.load(temperature_ptr + request * stride_temperature)
    logits_ptrs = logits_ptr + row * stride_logits + token_ids
    scores = tl.load(logits_ptrs, token_ids < vocab_size, -float("inf"))
    if temperature > 0:
        seed = tl.load(seeds_ptr + request)
        position = tl.load(positions_ptr + row) + position_offset
        scores += temperature * _gumbel_noise(seed, position, token_ids)

    best_score, best_index = tl.max(scores, 0, return_indices=True)
    tl.store(tile_scores_ptr + row * tl.num_programs(1) + tile, best_score)
    # Even a row of NaN must give a token of the vocabulary.
    best_token = tl.minimum(tile * BLOCK_VOCAB + best_index, vocab_size - 1)
    tl.store(tile_tokens_ptr + row * tl.num_programs(1) + tile, best_token)


@triton.jit
def gumbel_reduce_kernel(
    tile_scores_ptr,
    tile_tokens_ptr,
    out_ptr,
    NUM_TILES: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
):
    """Grid (rows). One warp takes the token of its row's best tile."""
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    tiles = tl.arange(0, BLOCK_TILES)
    scores = tl.load(tile_scores_ptr + row * NUM_TILES + tiles, tiles < NUM_TILES, -float("inf"))
    best_tile = tl.minimum(tl.argmax(scores, 0), NUM_TILES - 1)
    tl.store(out_ptr + row, tl.load(tile_tokens_ptr + row * NUM_TILES + best_tile))


def gumbel_sample(logits: Tensor, temperature: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    return _sample(logits, temperature.contiguous(), seeds, None, positions, position_offset=0)


def sample_next_tokens(
    logits: Tensor, temperature: Tensor, seeds: Tensor, request_indices: Tensor, positions: Tensor
) -> Tensor:
    request_indices = request_indices.contiguous()
    return _sample(logits, temperature, seeds, request_indices, positions, position_offset=1)


def _sample(
    logits: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    request_indices: Tensor | None,
    positions: Tensor,
    position_offset: int,
) -> Tensor:
    num_rows, vocab_size = logits.shape
    num_tiles = cdiv(vocab_size, BLOCK_VOCAB)
    tile_scores = logits.new_empty(num_rows, num_tiles)
    tile_tokens = logits.new_empty(num_rows, num_tiles, dtype=torch.int64)
    out = tile_tokens.new_empty(num_rows)
    launch(
        gumbel_argmax_kernel,
        (num_rows, num_tiles),
        logits_ptr=logits,
        stride_logits=logits.stride(0),
        vocab_size=vocab_size,
        temperature_ptr=temperature,
        stride_temperature=temperature.stride(0),
        seeds_ptr=seeds.contiguous(),
        request_indices_ptr=request_indices,
        positions_ptr=positions.contiguous(),
        position_offset=position_offset,
        tile_scores_ptr=tile_scores,
        tile_tokens_ptr=tile_tokens,
        BLOCK_VOCAB=BLOCK_VOCAB,
    )
    launch(
        gumbel_reduce_kernel,
        (num_rows,),
        tile_scores_ptr=tile_scores,
        tile_tokens_ptr=tile_tokens,
        out_ptr=out,
        NUM_TILES=num_tiles,
        BLOCK_TILES=next_power_of_2(num_tiles),
        num_warps=1,
    )
    return out
