# mypy: allow-untyped-defs, allow-incomplete-defs
"""Block-scaled FP8 and FP4 inside a kernel. FORMAT is a `QuantFormat`."""

import triton
import triton.language as tl

from minidsv4.kernels.gpu import current_gpu


@triton.jit
def decode_e8m0(code):
    """An E8M0 code is a float32's biased exponent, which lies above its 23 bits of mantissa."""
    return (code.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def reciprocal_e8m0(code):
    """1 / decode_e8m0(code), exactly: the exponent is mirrored about its bias."""
    return decode_e8m0(2 * 127 - code)


@triton.jit
def ceil_to_e8m0(x):
    """The code of the smallest power of two that is at least x. Any mantissa bit carries over."""
    return (x.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23


@triton.jit
def _decode_e4m3_in_hardware(code):
    return code.to(tl.float8e4nv, bitcast=True).to(tl.float32)


@triton.jit
def _decode_e4m3_with_integers(code):
    """Its bits, moved into a float16, are its value times 2^-8, also for subnormals.

    The code of NaN, which no rounding here produces, would read as 480.
    """
    code = code.to(tl.uint16)
    magnitude = (code & 0x7F) << 7
    sign = (code & 0x80) << 8
    half = (magnitude | sign).to(tl.uint16).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * 2.0**8


# Not a branch on a global constant, which Triton may check again at every launch.
_decode_e4m3 = _decode_e4m3_in_hardware if current_gpu().has_fp8 else _decode_e4m3_with_integers


@triton.jit
def unpack_e4m3(codes):
    """From uint8 to bfloat16, exactly, in five instructions for two values.

    Each code goes to the high byte of a 16-bit half. Its exponent and mantissa then move down four
    bits, which gives the bfloat16 of its value times 2^-120. 0x7B80 is 2^120, and 0x8000 is -0.
    """
    PTX: tl.constexpr = """{
        .reg .b32 codes<2>, magnitudes<2>, factor, signs;
        mov.b32 factor, 0x7B807B80;
        mov.b32 signs, 0x80008000;
        prmt.b32 codes0, $2, 0, 0x1404;
        prmt.b32 codes1, $2, 0, 0x3424;
        shr.u32 magnitudes0, codes0, 4;
        shr.u32 magnitudes1, codes1, 4;
        and.b32 magnitudes0, magnitudes0, 0x07F007F0;
        and.b32 magnitudes1, magnitudes1, 0x07F007F0;
        and.b32 codes0, codes0, signs;
        and.b32 codes1, codes1, signs;
        or.b32 codes0, codes0, magnitudes0;
        or.b32 codes1, codes1, magnitudes1;
        fma.rn.bf16x2 $0, codes0, factor, signs;
        fma.rn.bf16x2 $1, codes1, factor, signs;
    }"""
    return tl.inline_asm_elementwise(PTX, "=r,=r,r", [codes], tl.bfloat16, is_pure=True, pack=4)


@triton.jit
def _decode_e2m1(code):
    """Of the low nibble. Its bits, moved into a float16, are its value times 2^-14."""
    code = code.to(tl.uint16)
    magnitude = (code & 7) << 9
    sign = (code & 8) << 12
    half = (magnitude | sign).to(tl.uint16).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * 2.0**14


@triton.jit
def _encode_magnitude(x, MANTISSA_BITS: tl.constexpr, EXPONENT_BIAS: tl.constexpr):
    """The code of the small float that is nearest to the float32 x ≥ 0, ties to even."""
    # As float32's biased exponent. Subnormals count in the steps of the smallest normal number.
    MIN_EXPONENT: tl.constexpr = 127 + 1 - EXPONENT_BIAS
    exponent = tl.maximum(x.to(tl.int32, bitcast=True) >> 23, MIN_EXPONENT)
    # Adding a large power of two rounds x, and leaves its count of steps in the lowest bits.
    shifted = x + decode_e8m0(exponent + 23 - MANTISSA_BITS)
    steps = shifted.to(tl.int32, bitcast=True) & 0xFF
    return ((exponent - MIN_EXPONENT) << MANTISSA_BITS) + steps


@triton.jit
def _tail_ptr(vector_ptr, body_width, FORMAT: tl.constexpr):
    """Where channel 0 would lie if all channels had the type of the unquantised tail."""
    DTYPE: tl.constexpr = tl.bfloat16 if FORMAT.tail_bytes == 2 else tl.float32
    return (vector_ptr + body_width).to(tl.pointer_type(DTYPE)) - body_width


@triton.jit
def load_dequantized(
    data_ptr,
    scale_ptr,
    slots,
    mask,
    width,
    start,
    BLOCK_D: tl.constexpr,
    FORMAT: tl.constexpr,
):
    """BLOCK_D channels, from `start` on, of the vectors at `slots`: float32 [slots, BLOCK_D].

    What is masked or beyond `width` is zero. A scale per row is left to the caller.
    """
    slots = slots.to(tl.int64)[:, None]
    mask = mask[:, None]
    offs_d = start + tl.arange(0, BLOCK_D)[None, :]
    body_width = width - FORMAT.tail
    vector_ptr = data_ptr + slots * (width + FORMAT.tail * (FORMAT.tail_bytes - 1))

    if FORMAT.values == "plain":
        x = tl.load(vector_ptr + offs_d, mask & (offs_d < width), 0).to(tl.float32)
    elif FORMAT.values == "e4m3":
        x = _decode_e4m3(tl.load(vector_ptr + offs_d, mask & (offs_d < body_width), 0))
    else:
        num_bytes = width // 2
        offs_byte = start // 2 + tl.arange(0, BLOCK_D // 2)[None, :]
        packed = tl.load(
            data_ptr + slots * num_bytes + offs_byte, mask & (offs_byte < num_bytes), 0
        )
        x = tl.interleave(_decode_e2m1(packed), _decode_e2m1(packed >> 4))

    if FORMAT.block_size:
        CHANNELS_PER_SCALE: tl.constexpr = min(FORMAT.block_size, BLOCK_D)
        TILE_SCALES: tl.constexpr = BLOCK_D // CHANNELS_PER_SCALE
        num_scales = tl.cdiv(body_width, FORMAT.block_size)
        offs_scale = start // FORMAT.block_size + tl.arange(0, TILE_SCALES)[None, :]
        codes = tl.load(
            scale_ptr + slots * num_scales + offs_scale, mask & (offs_scale < num_scales), 0
        )
        scales = decode_e8m0(codes) if FORMAT.scales == "e8m0" else _decode_e4m3(codes)
        blocks = x.reshape(x.shape[0], TILE_SCALES, CHANNELS_PER_SCALE)
        x = (blocks * scales[:, :, None]).reshape(x.shape[0], BLOCK_D)

    if FORMAT.tail:
        tail_mask = mask & (offs_d >= body_width) & (offs_d < width)
        x += tl.load(_tail_ptr(vector_ptr, body_width, FORMAT) + offs_d, tail_mask, 0)
    return x


@triton.jit
def store_quantized(x, data_ptr, scale_ptr, slots, mask, FORMAT: tl.constexpr):
    """Round x, float32 [slots, width], into `slots`, bit for bit as `quantize` does."""
    NUM_VECTORS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    slots = slots.to(tl.int64)[:, None]
    mask = mask[:, None]
    if FORMAT.values == "plain":
        tl.store(data_ptr + slots * WIDTH + tl.arange(0, WIDTH)[None, :], x, mask)
    else:
        E4M3_MAX: tl.constexpr = 448.0
        E2M1_MAX: tl.constexpr = 6.0
        MAX_VALUE: tl.constexpr = E4M3_MAX if FORMAT.values == "e4m3" else E2M1_MAX
        NUM_BLOCKS: tl.constexpr = WIDTH // FORMAT.block_size
        NUM_SCALES: tl.constexpr = NUM_BLOCKS - FORMAT.tail // FORMAT.block_size

        # Triton's `/` is approximate, and the last bit can decide a code.
        magnitude = tl.abs(x).reshape(NUM_VECTORS, NUM_BLOCKS, FORMAT.block_size)
        amax = tl.maximum(tl.max(magnitude, 2), FORMAT.min_amax)
        exact_scale = tl.div_rn(amax, MAX_VALUE)
        if FORMAT.scales == "e8m0":
            scale_codes = ceil_to_e8m0(exact_scale)
            magnitude *= reciprocal_e8m0(scale_codes)[:, :, None]
        else:
            exact_scale = tl.minimum(exact_scale, E4M3_MAX)
            scale_codes = _encode_magnitude(exact_scale, MANTISSA_BITS=3, EXPONENT_BIAS=7)
            magnitude = tl.div_rn(magnitude, _decode_e4m3(scale_codes.to(tl.uint8))[:, :, None])
        offs_scale = tl.arange(0, NUM_BLOCKS)[None, :]
        scale_ptrs = scale_ptr + slots * NUM_SCALES + offs_scale
        tl.store(scale_ptrs, scale_codes.to(tl.uint8), mask & (offs_scale < NUM_SCALES))

        magnitude = tl.minimum(magnitude, MAX_VALUE).reshape(NUM_VECTORS, WIDTH)
        sign = (x.to(tl.int32, bitcast=True) >> 31) & 1
        if FORMAT.values == "e4m3":
            codes = _encode_magnitude(magnitude, MANTISSA_BITS=3, EXPONENT_BIAS=7) | sign << 7
        else:
            nibbles = _encode_magnitude(magnitude, MANTISSA_BITS=1, EXPONENT_BIAS=1) | sign << 3
            low, high = nibbles.reshape(NUM_VECTORS, WIDTH // 2, 2).split()
            codes = low | high << 4

        BODY_BYTES: tl.constexpr = codes.shape[1] - FORMAT.tail
        vector_ptr = data_ptr + slots * (BODY_BYTES + FORMAT.tail * FORMAT.tail_bytes)
        offs = tl.arange(0, codes.shape[1])[None, :]
        tl.store(vector_ptr + offs, codes.to(tl.uint8), mask & (offs < BODY_BYTES))
        if FORMAT.tail:
            tail_ptr = _tail_ptr(vector_ptr, BODY_BYTES, FORMAT)
            tl.store(tail_ptr + offs, x, mask & (offs >= BODY_BYTES))
