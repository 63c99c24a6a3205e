"""Pages, the prefix cache and preemption: on a CPU, and on a GPU with each backend's graphs."""

import random
from array import array
from unittest import mock

import pytest
import torch
from helpers.checkpoints import (
    DRAFT_BLOCK,
    EXPECTED,
    HYBRID_POOLS,
    IDS,
    WINDOW,
    model_of,
    random_tokens,
    selecting_nothing,
)
from helpers.engines import CPU, PADDED, TARGETS, assert_partitioned, engine_for, engine_with
from helpers.jobs import Job, run
from helpers.oracles import assert_near_plain, assert_plain, plain_engine
from helpers.probes import engram_rows, watch

from minidsv4.mem_cache.manager import KVCacheManager
from minidsv4.mem_cache.prefix import PrefixHasher
from minidsv4.mem_cache.translator import Space

PAGE = 4  # of `engine_for`


def everywhere(names, cases, cpu_only=()):
    params = [target.param(*case) for target in TARGETS if target != PADDED for case in cases]
    return pytest.mark.parametrize(
        f"target, {names}", params + [CPU.param(*case) for case in cpu_only]
    )


def each_pool(*more):
    return [(pool, *more) for pool in HYBRID_POOLS]


def precise_engine(target, pool, **options):
    """In bfloat16, a flipped selection would spoil much of a short answer, so none is made."""
    model, needed = model_of(pool)
    model = model if target.dtype == "float32" else selecting_nothing(pool)
    return engine_for(
        model, target, dtype=target.dtype, kv_cache_dtype=target.dtype, **options | needed
    )


def serve(engine, *jobs):
    return (assert_plain if engine.options.dtype == "float32" else assert_near_plain)(engine, *jobs)


@everywhere("pool, mode", each_pool("bounded"), cpu_only=[("v41", "off")])
@pytest.mark.sample("v41-bounded", "static", "unified")
def test_a_window_page_is_not_freed_while_a_launched_step_reads_it(target, pool, mode):
    # Without the prefix cache, a page that slides out is free at once, and so becomes NaN.
    tight = dict(
        block_size=4 if pool == "v4" else 2,
        kv_cache_tokens=64,
        max_num_batched_tokens=13,
        enable_prefix_caching=False,
    )
    engine = precise_engine(
        target, pool, decoder_replay=mode, proposals=DRAFT_BLOCK, overlap=True, **tight
    )
    serve(engine, Job(IDS[:30], 16), Job(IDS[30:41], 16), Job(IDS[50:80], 8))


@everywhere(
    "pool, mode, page",
    [*each_pool("bounded", 16), ("v4-128", "bounded", 128)],
    cpu_only=[("v41", "off", 2), ("v41", "off", 16)],
)
@pytest.mark.sample("bounded-16")
def test_a_hit_has_its_window_and_compressor_state(target, pool, mode, page):
    # Larger steps in bfloat16 round their inputs to FP8.
    rows = 160 if target.dtype == "float32" else 32
    engine = precise_engine(
        target,
        pool,
        decoder_replay=mode,
        block_size=page,
        kv_cache_tokens=4096,
        max_num_batched_tokens=rows,
    )

    def cached(*prompts):
        return [
            result.cached_tokens
            for result in serve(engine, *(Job(prompt, 2) for prompt in prompts))
        ]

    first = random_tokens(140, 1)
    other = random_tokens(40, 2)
    assert cached(first) + cached(other) + cached(first) == [0, 0, 139 // page * page]
    forks = [1, 2, 3, 4, 5, 15, 16, 17, 127, 128, 129]
    assert cached(*(first[:k] + random_tokens(WINDOW, 100 + k) for k in forks)) == [
        k // page * page for k in forks
    ]


@everywhere("pool", each_pool())
def test_a_hit_falls_back_to_a_boundary_that_still_has_its_window(target, pool):
    engine = precise_engine(target, pool, decoder_replay="off")
    run(engine, Job(IDS[:41], 1))
    window = engine.cache.allocators[Space.WINDOW]
    pages = [page for page, keys in window.keys_of.items() if isinstance(keys[0], tuple)]
    window.evictable.move_to_end(pages[8], last=False)  # that of positions 32 to 35
    for page in [window.allocate() for _ in range(len(window.free) + 1)]:
        window.release(page)
    assert serve(engine, Job(IDS[:41]))[0].cached_tokens == 32


@everywhere("pool, overlap", each_pool(True), cpu_only=[("v41", False)])
@pytest.mark.sample("v41-True", "unified")
def test_a_page_is_not_published_before_it_is_written(target, pool, overlap):
    def cached(*jobs):
        engine = precise_engine(target, pool, decoder_replay="off", proposals=3, overlap=overlap)
        return serve(engine, *jobs)[1].cached_tokens

    assert cached(Job(IDS[:11], aborts=0), Job(IDS[:11])) == 0
    for steps in (1, 2):  # of 24 rows; with overlap, the last is still in flight at the abort
        assert cached(Job(IDS[:60], aborts=steps), Job(IDS[:60])) == 24 * steps


@pytest.mark.parametrize(("seed", "kind"), list(enumerate([*HYBRID_POOLS, "unified"])))
def test_free_cached_and_held_pages_partition_each_space(seed, kind):
    """Drives the manager alone, and notes for each page the prefix that was last written to it."""
    rng = random.Random(seed)
    pool = engine_with(kind, kv_cache_tokens=64).pool
    cache = KVCacheManager(pool, 4, prefix_caching=True)
    live = {}  # allocation -> (tokens, length)
    written = {}  # (allocator, page) -> (space, prefix)
    num_hits = 0

    def admit():
        tokens = [t for _ in range(rng.randint(1, 8)) for t in [rng.random() < 0.2] * PAGE] + [0]
        tokens = array("I", tokens)
        prefix = PrefixHasher(tokens, PAGE, replay_start=0)
        hit = cache.find_hit(prefix, len(tokens) - 1)
        allocation = cache.admit(prefix, hit, spare_pages=0, window_tokens=0)
        if allocation:
            live[allocation] = tokens, hit.start
        return bool(allocation and hit.start)

    def grow_or_release(allocation):
        tokens, length = live[allocation]
        end = length + rng.randint(1, 9)
        tokens.extend([0] * max(0, end - len(tokens)))
        if rng.random() >= 0.8 or not cache.reserve(allocation, end):
            cache.release(allocation)
            del live[allocation]
            return
        for space, pages in allocation.pages.items():
            first = max(length, allocation.hit.end) if space == Space.FULL else length
            for index in range(first // PAGE, -(-end // PAGE)):
                prefix = tokens[: min(end, (index + 1) * PAGE)]
                written[cache.allocators[space], pages[index]] = space, prefix
        cache.confirm(allocation, end)
        live[allocation] = tokens, end

    for _ in range(3000):
        if rng.random() < 0.3 or not live:
            num_hits += admit()
        else:
            grow_or_release(rng.choice(list(live)))
        assert_partitioned(cache, live, pool.layout.num_pages)
        for allocation, (tokens, length) in live.items():
            window_start = max(0, length - WINDOW)
            if allocation.hit.start < allocation.hit.end:
                window_start = max(window_start, allocation.hit.start)
            for space, first in [(Space.FULL, 0), (Space.WINDOW, window_start)]:
                for index in range(first // PAGE, -(-length // PAGE)):
                    found = written[cache.allocators[space], allocation.pages[space][index]]
                    end = max(length, allocation.hit.end) if space == Space.FULL else length
                    assert found == (space, tokens[: min(end, (index + 1) * PAGE)])
    assert num_hits > 100


HIT_RATES = [
    ("v41", "off", 40, 48),
    ("v41", "bounded", 40, 48),
    ("v41", "exact", 40, 36),
    ("v4", "bounded", 40, 48),
]


@everywhere(
    "pool, mode, repeat, second_turn, proposals",
    [(*case, 3) for case in HIT_RATES],
    cpu_only=[(*case, 0) for case in HIT_RATES],
)
@pytest.mark.sample("bounded")
def test_speculation_does_not_lower_the_hit_rate(
    target, pool, mode, repeat, second_turn, proposals
):
    engine = precise_engine(target, pool, decoder_replay=mode, proposals=proposals, overlap=True)
    first, again = (serve(engine, Job(IDS[:42], 8))[0] for _ in range(2))
    (reply,) = serve(engine, Job(IDS[:42] + first.tokens + IDS[:9], 2))
    assert [result.cached_tokens for result in (first, again, reply)] == [0, repeat, second_turn]


@everywhere("mode, chunk", [("bounded", 3)], cpu_only=[("bounded", 1), ("off", 24), ("exact", 24)])
def test_engram_history_survives_chunks_and_hits(target, mode, chunk):
    engine = precise_engine(target, "v41", decoder_replay=mode, max_num_batched_tokens=chunk)
    for length, hit in [(13, 0), (37, 12)]:
        with engram_rows(engine) as rows:
            assert run(engine, Job(IDS[:length], 1))[0].cached_tokens == hit
        assert torch.equal(
            torch.stack([rows[0, 0, p] for p in range(hit, length)]),
            EXPECTED["engram_rows"][hit:length],
        )


def test_engram_history_survives_rejection_and_preemption():
    engine = engine_for(proposals=3)

    def preempt(step):
        if step == 3:
            engine.scheduler.preempt(engine.requests[0])

    with engram_rows(engine) as rows:
        (result,) = assert_plain(engine, Job(IDS[:13], 12), after_step=preempt)
    assert (
        engine.scheduler.preemptions == 1
        and engine.counters.accepted_tokens < 3 * engine.counters.drafts
    )
    with engram_rows(one_pass := plain_engine()) as expected:
        run(one_pass, Job(IDS[:13] + result.tokens[:-1], 1))
    assert all(torch.equal(rows[0, 0, p], expected[0, 0, p]) for p in range(24))


@everywhere(
    "pool, overlap, proposals, caching",
    [*each_pool(True, 0, True), ("v41", True, DRAFT_BLOCK, False)],
    cpu_only=[("v41", False, 0, False)],
)
@pytest.mark.sample("static", "v41-True-5")
def test_the_smallest_pool_ends_every_request_without_a_preemption_storm(
    target, pool, overlap, proposals, caching
):
    smallest = dict(kv_cache_tokens=48, max_model_len=48, enable_prefix_caching=caching)
    engine = precise_engine(target, pool, overlap=overlap, proposals=proposals, **smallest)
    prefilled = []
    growth = 40 if pool == "unified" else 16  # which has room for more
    jobs = [Job(IDS[k : k + 5], growth) for k in range(4)] + [
        Job(IDS[50:94], 4, arrives=1),
        Job(IDS[:30], 18),
    ]
    with watch(
        engine.scheduler,
        "schedule",
        lambda step: prefilled.extend(s.num_rows for s in step.prefills) if step else None,
    ):
        serve(engine, *jobs)
    assert 0 < engine.scheduler.preemptions <= len(jobs)
    assert sum(prefilled) <= sum(len(job.prompt) + job.params.max_tokens for job in jobs)


@everywhere(
    "pool, caching", [("v41", True), ("v4", False), ("static", False)], cpu_only=[("v41", False)]
)
def test_a_long_prefill_does_not_starve_on_its_own_window_pages(target, pool, caching):
    options = dict(
        kv_cache_tokens=240,
        max_num_seqs=2,
        max_num_batched_tokens=16,
        enable_prefix_caching=caching,
    )
    engine = precise_engine(target, pool, overlap=True, **options)
    assert engine.pool.layout.num_pages[Space.WINDOW] * PAGE < 100
    serve(engine, Job(IDS[:5], 16), Job(random_tokens(200, 3), 2))
    assert engine.scheduler.preemptions == 0


@everywhere("caching", [(True,)], cpu_only=[(False,)])
def test_a_unified_pool_serves_the_longest_request_that_it_promises(target, caching):
    budget = 1 << (20 if target.dtype == "float32" else 19)
    with mock.patch("minidsv4.engine.startup.build.spare_bytes", return_value=budget):
        options = dict(
            kv_cache_tokens=None, max_num_seqs=8, overlap=True, enable_prefix_caching=caching
        )
        static, unified = (
            precise_engine(target, pool, **options) for pool in ("static", "unified")
        )
    longest = unified.limits.max_model_len
    # The memory would hold 256 tokens without any window.
    assert static.limits.max_model_len < longest < 256
    serve(unified, Job(IDS[:5], 30), Job(random_tokens(longest - 12, 3), 12), Job(IDS[:30], 9))


def test_only_an_equal_salt_shares_a_prefix():
    engine = engine_for(decoder_replay="off")
    salts = [None, "a", "", "None", "a", None]
    jobs = [Job(IDS[:21], 1, cache_salt=salt, arrives=2 * i) for i, salt in enumerate(salts)]
    assert [result.cached_tokens for result in run(engine, *jobs)] == [0, 0, 0, 0, 20, 20]
