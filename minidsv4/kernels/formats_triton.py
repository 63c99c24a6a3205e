# mypy: allow-untyped-defs, allow-incomplete-defs
"""The block formats inside a kernel. FORMAT is a `Format`."""

import triton
import triton.language as tl


@triton.jit
def power_of_two(byte):
    return (byte.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def exponent_above(x):
    return (x.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23


@triton.jit
def from_e4m3(byte):
    return byte.to(tl.float8e4nv, bitcast=True).to(tl.float32)


@triton.jit
def from_e2m1(code):
    """The bits of a code, moved into a float16, are its value times 2^-14."""
    code = code.to(tl.uint16)
    return ((code & 7) << 9 | (code & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True).to(
        tl.float32
    ) * 16384.0


@triton.jit
def small_float(x, MANTISSA: tl.constexpr, BIAS: tl.constexpr):
    """The code of the nearest value to x ≥ 0, ties to even: adding a large power of two drops the other bits."""
    exponent = tl.maximum(x.to(tl.int32, bitcast=True) >> 23, 128 - BIAS)
    steps = (x + power_of_two(exponent + 23 - MANTISSA)).to(tl.int32, bitcast=True) & 0xFF
    return ((exponent - (128 - BIAS)) << MANTISSA) + steps


@triton.jit
def _tail(vector, body, FORMAT: tl.constexpr):
    """Where channel 0 would lie, if all had the type of the tail."""
    return (vector + body).to(
        tl.pointer_type(tl.bfloat16 if FORMAT.tail_bytes == 2 else tl.float32)
    ) - body


@triton.jit
def load_vectors(data, scale, slot, real, width, start, SPAN: tl.constexpr, FORMAT: tl.constexpr):
    """Channels start … start + SPAN of the vectors at `slot`, in float32. Zeros where not `real`."""
    slot, real, channel = (
        slot.to(tl.int64)[:, None],
        real[:, None],
        start + tl.arange(0, SPAN)[None, :],
    )
    body, vector = (
        width - FORMAT.tail,
        data + slot * (width + FORMAT.tail * (FORMAT.tail_bytes - 1)),
    )
    if FORMAT.values == "plain":
        x = tl.load(vector + channel, real & (channel < width), 0).to(tl.float32)
    elif FORMAT.values == "e4m3":
        x = from_e4m3(tl.load(vector + channel, real & (channel < body), 0))
    else:
        pair = start // 2 + tl.arange(0, SPAN // 2)[None, :]
        both = tl.load(data + slot * (width // 2) + pair, real & (pair < width // 2), 0)
        x = tl.interleave(from_e2m1(both), from_e2m1(both >> 4))
    if FORMAT.block:
        BLOCK: tl.constexpr = min(FORMAT.block, SPAN)
        blocks, block = (
            tl.cdiv(body, FORMAT.block),
            start // FORMAT.block + tl.arange(0, SPAN // BLOCK)[None, :],
        )
        byte = tl.load(scale + slot * blocks + block, real & (block < blocks), 0)
        factor = power_of_two(byte) if FORMAT.scales == "e8m0" else from_e4m3(byte)
        x = (x.reshape(x.shape[0], SPAN // BLOCK, BLOCK) * factor[:, :, None]).reshape(
            x.shape[0], SPAN
        )
    if FORMAT.tail:
        x += tl.load(
            _tail(vector, body, FORMAT) + channel, real & (channel >= body) & (channel < width), 0
        )
    return x


@triton.jit
def store_vectors(x, data, scale, slot, real, FORMAT: tl.constexpr):
    """Round x [vectors, width] into `slot`."""
    COUNT: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    slot, real = slot.to(tl.int64)[:, None], real[:, None]
    if FORMAT.values == "plain":
        tl.store(data + slot * WIDTH + tl.arange(0, WIDTH)[None, :], x, real)
    else:
        BLOCKS: tl.constexpr = WIDTH // FORMAT.block
        LARGEST: tl.constexpr = 448.0 if FORMAT.values == "e4m3" else 6.0
        size = tl.abs(x).reshape(COUNT, BLOCKS, FORMAT.block)
        least = tl.div_rn(tl.maximum(tl.max(size, 2), FORMAT.floor), LARGEST)
        if FORMAT.scales == "e8m0":
            byte = exponent_above(least)
            size *= power_of_two(254 - byte)[:, :, None]
        else:
            byte = small_float(tl.minimum(least, 448.0), 3, 7)
            size = tl.div_rn(size, from_e4m3(byte.to(tl.uint8))[:, :, None])
        ROUNDED: tl.constexpr = BLOCKS - FORMAT.tail // FORMAT.block
        block = tl.arange(0, BLOCKS)[None, :]
        tl.store(scale + slot * ROUNDED + block, byte.to(tl.uint8), real & (block < ROUNDED))
        size, negative = (
            tl.minimum(size, LARGEST).reshape(COUNT, WIDTH),
            (x.to(tl.int32, bitcast=True) >> 31) & 1,
        )
        if FORMAT.values == "e4m3":
            code = small_float(size, 3, 7) | negative << 7
        else:
            low, high = (
                (small_float(size, 1, 1) | negative << 3).reshape(COUNT, WIDTH // 2, 2).split()
            )
            code = low | high << 4
        BODY: tl.constexpr = code.shape[1] - FORMAT.tail
        vector, channel = (
            data + slot * (BODY + FORMAT.tail * FORMAT.tail_bytes),
            tl.arange(0, code.shape[1])[None, :],
        )
        tl.store(vector + channel, code.to(tl.uint8), real & (channel < BODY))
        if FORMAT.tail:
            tl.store(_tail(vector, BODY, FORMAT) + channel, x, real & (channel >= BODY))
