# mypy: allow-untyped-defs, allow-incomplete-defs
import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.launch_triton import begin, cdiv, launch, padded

SPAN = 2048


@triton.jit
def _scramble(x):
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16


@triton.jit
def _gumbel(key, position, token):
    row = _scramble(key.to(tl.uint32) ^ _scramble((position + 1).to(tl.uint32)))
    bits = _scramble(
        _scramble(token.to(tl.uint32) ^ row) + _scramble((key >> 32).to(tl.uint32) ^ row)
    )
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log(1 - u), by its series where 1 - u would lose digits
    return -tl.log(tl.where(u < 0.02, u * (1 + u * (0.5 + u * (1 / 3 + u * 0.25))), -tl.log(1 - u)))


@triton.jit
def _best_of_part(
    logits, stride, vocabulary, temperature, key, position, scores, tokens, SPAN: tl.constexpr
):
    row, part = begin(), tl.program_id(1)
    token, heat = part * SPAN + tl.arange(0, SPAN), tl.load(temperature + row)
    score = tl.load(logits + row * stride + token, token < vocabulary, -float("inf"))
    if heat > 0:
        score += heat * _gumbel(tl.load(key + row), tl.load(position + row), token)
    best, place = tl.max(score, 0, return_indices=True)
    tl.store(scores + row * tl.num_programs(1) + part, best)
    tl.store(
        tokens + row * tl.num_programs(1) + part, tl.minimum(part * SPAN + place, vocabulary - 1)
    )


@triton.jit
def _best_part(scores, tokens, out, PARTS: tl.constexpr, SPAN: tl.constexpr):
    row, part = begin(), tl.arange(0, SPAN)
    best = tl.argmax(tl.load(scores + row * PARTS + part, part < PARTS, -float("inf")), 0)
    tl.store(out + row, tl.load(tokens + row * PARTS + tl.minimum(best, PARTS - 1)))


def choose(logits: Tensor, temperature: Tensor, key: Tensor, position: Tensor) -> Tensor:
    rows, vocabulary = logits.shape
    parts, out = cdiv(vocabulary, SPAN), torch.empty_like(key)
    scores, tokens = logits.new_empty(rows, parts), key.new_empty(rows, parts)
    settings = temperature.contiguous(), key.contiguous(), position.contiguous()
    launch(
        _best_of_part,
        (rows, parts),
        logits,
        logits.stride(0),
        vocabulary,
        *settings,
        scores,
        tokens,
        SPAN,
    )
    launch(_best_part, (rows,), scores, tokens, out, parts, padded(parts), num_warps=1)
    return out
