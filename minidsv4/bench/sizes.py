"""How large each case is. Lengths are in tokens."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Steps:
    """Of a decode under one routing."""

    warm_up: int  # until a cache of experts is in its steady state
    timed: int


@dataclass(frozen=True, kw_only=True)
class OffloadDecode:
    batch_size: int
    constant: Steps
    synthetic: Steps
    uniform: Steps  # Whatever the cache holds hits equally often, so this needs little warm-up.


@dataclass(frozen=True, kw_only=True)
class OffloadSizes:
    """With experts in host memory. A step that misses is slow, so there are few."""

    single: OffloadDecode
    batched: OffloadDecode
    prefills: tuple[int, ...]
    steps_before_prefills: Steps
    steps_after_prefills: int  # too few to warm a cache that was flushed
    trace_positions: int  # It holds a short prompt with its decode. Longer prompts wrap around.
    # With Engram on a disk, where each cold token takes about a hundred reads.
    engram_batch_sizes: tuple[int, ...]
    engram_steps: int
    engram_prefill: int


@dataclass(frozen=True, kw_only=True)
class Sizes:
    batch_sizes: tuple[int, ...]  # ascending
    short_context: int
    timed_steps: int  # of a decode after a short context
    prefill: int
    rows: tuple[int, ...]
    cached_history: int
    cached_turn: int
    long_context: int
    long_prefill: int
    longest_prefill: int
    choices_prompt: int
    num_choices: int
    throughput_length: int  # of each prompt, and of each output
    throughput_requests: tuple[int, ...]
    resume_history: int
    # At most a window, so that a turn which is sent again cannot hit its own pages under replay.
    resume_turn: int
    offload: OffloadSizes


FULL_SIZES = Sizes(
    batch_sizes=(1, 16, 64),
    short_context=256,
    timed_steps=64,
    prefill=8192,
    # Sizes that are not round show what the padding to a graph's size costs.
    rows=(
        *(1, 4, 16, 64, 128, 200, 256, 400, 512, 600, 777),
        *(1024, 1100, 1500, 2048, 2500, 3100, 4096, 5000, 6500, 8192),
    ),
    cached_history=32 * 1024,
    cached_turn=1000,
    long_context=64 * 1024,
    long_prefill=256 * 1024,
    longest_prefill=1_000_000,
    choices_prompt=4096,
    num_choices=16,
    throughput_length=1024,
    throughput_requests=(512, 1024),
    resume_history=200 * 1024,
    resume_turn=128,
    offload=OffloadSizes(
        single=OffloadDecode(
            batch_size=1, constant=Steps(8, 32), synthetic=Steps(192, 128), uniform=Steps(4, 32)
        ),
        batched=OffloadDecode(
            batch_size=8, constant=Steps(4, 16), synthetic=Steps(8, 12), uniform=Steps(2, 6)
        ),
        prefills=(8192, 32 * 1024),
        steps_before_prefills=Steps(48, 16),
        steps_after_prefills=8,
        trace_positions=1024,
        engram_batch_sizes=(1, 16),
        engram_steps=32,
        engram_prefill=1024,
    ),
)

# For the bundled model on a CPU.
SMALL_SIZES = Sizes(
    batch_sizes=(1, 4),
    short_context=24,
    timed_steps=8,
    prefill=128,
    rows=(1, 16, 50, 128),
    cached_history=256,
    cached_turn=40,
    long_context=1100,
    long_prefill=2048,
    longest_prefill=4000,
    choices_prompt=64,
    num_choices=4,
    throughput_length=4,
    throughput_requests=(16, 48),
    resume_history=256,
    resume_turn=16,
    offload=OffloadSizes(
        single=OffloadDecode(
            batch_size=1, constant=Steps(2, 4), synthetic=Steps(8, 16), uniform=Steps(2, 16)
        ),
        batched=OffloadDecode(
            batch_size=4, constant=Steps(2, 2), synthetic=Steps(2, 4), uniform=Steps(2, 4)
        ),
        prefills=(128, 512),
        steps_before_prefills=Steps(8, 8),
        steps_after_prefills=4,
        trace_positions=128,
        engram_batch_sizes=(1, 4),
        engram_steps=4,
        engram_prefill=64,
    ),
)
