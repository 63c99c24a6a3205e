"""Models, requests and random schedules for comparing a whole engine's answers bit for bit."""

import copy
import json
import random
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import torch
from helpers.engines import evict_windows
from helpers.jobs import Job, run
from helpers.probes import watch

from minidsv4.bench.geometry import FLASH, GPT_OSS_20B, V4_FLASH
from minidsv4.configs.options import EngineOptions
from minidsv4.engine import graphs
from minidsv4.engine.engine import Counters, Engine
from minidsv4.speculative.budget import RowBudget

# The benchmark geometries at full width, with a layer of each kind, and half of DeepSeek's 64
# experts. Two layers follow V4.1's cut, since with one, bounded replay would be exact.
CONFIGS = {
    "v4.1": FLASH
    | dict(
        num_hidden_layers=5,
        n_routed_experts=32,
        dspark_n_routed_experts=32,
        compress_ratios=[0, 2, 1, 1, 1],
        kv_source_layer_ids=[1, 2],
        index_source_layer_ids=[1, 2, 3],
        candidate_source_layer_id=2,
        engram_layer_ids=[1],
        engram_num_embeddings=[2403994],
        num_nextn_predict_layers=1,
        dspark_target_layer_ids=[2, 3, 4],
    ),
    "v4": V4_FLASH
    | dict(
        num_hidden_layers=4,
        n_routed_experts=32,
        compress_ratios=[0, 4, 128, 4, 0],
        num_hash_layers=1,
        dspark_target_layer_ids=[1, 2, 3],
    ),
    "gpt-oss": GPT_OSS_20B | dict(num_hidden_layers=4, layer_types=GPT_OSS_20B["layer_types"][:4]),
    "llama": dict(  # Llama-3.1-8B's widths
        model_type="llama",
        eos_token_id=128001,
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=3,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        rope_theta=500000,
    ),
}
MODELS = ["bundled", *CONFIGS]

LONG_PROMPT = 18_000  # V4.1's candidate blocks hold 16,384 entries
GRAPH_SIZES = (1, 3, 8, 16, 32, 64, 192, 512, 1024)  # few, since each takes time to capture
CHUNK_SIZES = (0, 1, 5, 20, 50, 130, 400, 900, 1500, 4096)
MAX_TOKENS = 16
# The hotter it is, the more the shared noise makes even a random drafter's proposals right.
SAMPLING = [
    dict(temperature=0, logprobs=5),
    dict(temperature=30, logprobs=0),
    dict(temperature=1, top_p=0.9, logprobs=20),
    dict(temperature=5, logprobs=2),
    dict(temperature=0.7, top_k=40, min_p=0.02, frequency_penalty=0.5, repetition_penalty=1.3),
    dict(temperature=10, logit_bias={7: 3.5}, min_tokens=4, stop_token_ids=[7], logprobs=1),
]


def start_engine(model, folder, **changes):
    options = dict(
        device="cuda",
        batch_invariant=True,
        kv_cache_tokens=65536,
        max_num_seqs=48,
        max_num_batched_tokens=4096,
    )
    if model in CONFIGS:
        (folder / "config.json").write_text(json.dumps(CONFIGS[model]))
        options |= dict(model=str(folder), load_format="dummy")
    with mock.patch.object(graphs, "GRAPH_SIZES", GRAPH_SIZES):
        return Engine(EngineOptions(**options | changes))


def set_replay(engine, mode):
    """Only `Engine.add` reads the mode, and a replaying engine has the graphs for every mode."""
    engine.options = engine.options.model_copy(update=dict(decoder_replay=mode))
    engine.reset()


def make_jobs(engine):
    """Seeded requests of many lengths. Most share a prefix with another, but not its end."""
    rng = random.Random(0)
    length = min(LONG_PROMPT, engine.limits.max_model_len - 2 * MAX_TOKENS)
    tokens = range(engine.config.vocab_size)
    text = rng.choices(tokens, k=length)
    prompts = [text, *(text[: length // part] + rng.choices(tokens, k=9) for part in (4, 7, 15))]
    prompts += [rng.choices(tokens, k=min(size, length)) for size in (1, 2, 14, 40, 61, 120, 250)]
    prompts.append(prompts[-1] + rng.choices(tokens, k=30))
    jobs = [
        Job(prompt, MAX_TOKENS, seed=index, **SAMPLING[index % len(SAMPLING)])
        for index, prompt in enumerate(prompts)
    ]
    # A trace makes its steps eager and unfused, also for the other requests in them.
    return [*jobs, Job(text[:20], 3, return_hidden_states=[0])]


def with_params(job, prompt, **changes):
    return Job(prompt, **job.params.model_dump() | changes)


def run_alone(engine, jobs):
    """Each request by itself, cold, in full steps and without proposals."""
    results = []
    for job in jobs:
        engine.reset()
        with mock.patch.object(engine.scheduler, "budget", None):
            results += run(engine, job)
    return results


@dataclass
class RandomBudget(RowBudget):
    rng: random.Random = field(default_factory=random.Random)

    def choose(self, num_requests):
        max_proposals = num_requests * self.block_size
        return self.rng.choice([0, max_proposals, self.rng.randint(1, max_proposals)])


class RandomSchedule:
    """Serves copies of the jobs, and between steps changes all that must not change an answer."""

    def __init__(self, engine, seed):
        self.engine = engine
        self.rng = random.Random(seed)
        self.events = Counter()
        self.step_sizes = set()

    def run(self, jobs, num_crowd=36):
        """Returns the index in `jobs` and the result of each copy."""
        engine = self.engine
        rng = self.rng
        # Each job comes twice, for a prefix hit. A crowd of the shorter ones comes at one time.
        arrivals = [(index, rng.randrange(60)) for index in [*range(len(jobs))] * 2]
        crowd = rng.choices(range(len(jobs) // 3, len(jobs) - 1), k=num_crowd)
        crowd_arrival = rng.randrange(40)
        arrivals += [(index, crowd_arrival) for index in crowd]
        rng.shuffle(arrivals)
        copies = [copy.copy(jobs[index]) for index, _ in arrivals]
        for job, (_, step) in zip(copies, arrivals, strict=True):
            job.arrives = step
        indices = [index for index, _ in arrivals]

        engine.reset()
        engine.counters = Counters()
        scheduler = engine.scheduler
        budget = engine.budget and RandomBudget(engine.budget.block_size, rng=rng)
        with (
            mock.patch.multiple(scheduler, budget=budget, max_rows=64, step_limit=None),
            mock.patch.object(engine.runner, "use_graphs", True),
            watch(scheduler, "schedule", self._count),
        ):
            results = run(engine, *copies, after_step=self._disturb)
        counters = engine.counters
        self.events["accepted proposal"] += counters.accepted_tokens
        self.events["rejected proposal"] += counters.proposed_tokens - counters.accepted_tokens
        return list(zip(indices, results, strict=True))

    def _disturb(self, step):
        engine = self.engine
        scheduler = engine.scheduler
        rng = self.rng
        engine.runner.use_graphs = rng.random() < 0.7
        max_rows = max(1, len(scheduler.running) + rng.choice(CHUNK_SIZES))
        scheduler.max_rows = min(max_rows, engine.options.max_num_batched_tokens)
        if scheduler.running and step < 100 and rng.random() < 0.3:
            victim = rng.choice(list(scheduler.running))
            scheduler.preempt(victim)
            # A long prompt that lost its pages again and again would never end.
            if victim.num_prompt_tokens < 1000 and rng.random() < 0.4:
                evict_all(engine)
        if rng.random() < 0.3:
            evict_windows(engine)

    def _count(self, step):
        if step is None:
            return
        runner = self.engine.runner
        in_graph = runner.use_graphs and runner.graphs.covers(step) and not step.is_traced
        self.step_sizes.add(step.num_rows)
        self.events["graph step" if in_graph else "eager step"] += 1
        self.events["decodes without proposals"] += bool(step.decodes) and not step.num_proposals
        self.events["replay batch"] += step.uses_replay_batch
        self.events["chunk beside decodes"] += bool(step.decodes and step.prefills)
        self.events["trace beside others"] += step.is_traced and len(step.spans) > 2
        self.events["crowd"] += len(step.decodes) > 16
        for span in step.admitted:
            request = span.request
            hit = self.engine.scheduler.running[request].hit
            num_generated = len(request.token_ids) - request.num_prompt_tokens
            self.events["prefix hit"] += 0 < hit.start == hit.end
            self.events["rebuilt window"] += hit.start < hit.end
            self.events["preempted decode"] += num_generated > 0
            self.events["decodes rerun as a prefill"] += min(num_generated, span.num_rows) > 2


def evict_all(engine):
    """Take and give back every page that nobody holds, as other traffic would."""
    for allocator in engine.cache.allocators.values():
        allocator.release(*[allocator.allocate() for _ in range(allocator.num_available)])


def logprob_bits(entry):
    """A token's logprob, and its alternatives' ids and logprobs. The bits tell -0 from 0."""
    values = torch.tensor([entry.logprob, *(logprob for _, logprob in entry.top)])
    assert values.isfinite().all(), entry
    token_ids = torch.tensor([token_id for token_id, _ in entry.top], dtype=torch.int32)
    return torch.cat([values.view(torch.int32), token_ids])


def first_difference(job, expected, tokens, logprobs):
    """Where an answer first departs from the expected result, in words; None if it does not."""
    prompt_length = len(job.prompt)
    answer = zip(tokens, logprobs, expected.tokens, expected.logprobs, strict=False)
    for index, (token, entry, expected_token, expected_entry) in enumerate(answer):
        is_equal = torch.equal(logprob_bits(entry), logprob_bits(expected_entry))
        if token != expected_token or not is_equal:
            return (
                f"prompt of {prompt_length}, row at position {prompt_length + index - 1}: "
                f"token {token} with {entry.logprob!r}, "
                f"not {expected_token} with {expected_entry.logprob!r}"
            )
    if not len(tokens) == len(logprobs) == len(expected.tokens):
        return f"prompt of {prompt_length}: {len(tokens)} tokens, not {len(expected.tokens)}"
    return None
