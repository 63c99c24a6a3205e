"""The sampler's kernels give a row the same bits alone and at every place of any step."""

import math

import pytest
import torch
from helpers.checkpoints import IDS
from helpers.engines import TRITON, engine_for
from helpers.jobs import Job, run
from helpers.probes import watch_logits
from kernel_helpers import DEVICE, gpu, randint, randn, run_both, use_kernels

from minidsv4.kernels.ops.filters import apply_filters
from minidsv4.kernels.ops.logprobs import compute_logprobs
from minidsv4.kernels.ops.sampling import sample_next_tokens

# Temperature, top_k, top_p and min_p. The first three filter nothing that could be sampled.
SETTINGS = [
    (1, math.inf, 1, 0),
    (0, math.inf, 1, 0),
    (0, 3, 0.4, 1),
    (1, math.inf, 0.9, 0),
    (0.7, 50, 0.83, 0),
    (1.5, 2000, 0.99, 0.2),
    (2, 700, 1, 0),
]
NUM_KINDS = len(SETTINGS)
STEP_SIZES = [2, 3, 31, 33, 132, 256, 1000, 8192]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def tied_logits(num_rows, vocab_size):
    """Every other row has many equal logits, also among its best."""
    logits = 3 * randn(num_rows, vocab_size)
    logits[::2] = logits[::2].round().clamp(max=9)
    return logits


@pytest.mark.parametrize("vocab_size", [20, 4999, gpu(201088)])
@pytest.mark.parametrize("num_top", [0, 1, 20])
def test_logprobs_are_those_of_a_stable_sort_in_float64(vocab_size, num_top):
    logits = tied_logits(3, vocab_size)
    token_ids = randint(0, vocab_size, 3)
    logprobs = logits.double().log_softmax(1)
    top_token_ids = logits.sort(descending=True, stable=True).indices[:, :num_top]
    expected = logprobs.gather(1, torch.cat([token_ids[:, None], top_token_ids], 1))
    for result in run_both(compute_logprobs, logits, token_ids, num_top):
        assert torch.equal(result.top_token_ids, top_token_ids)
        actual = torch.cat([result.logprobs[:, None], result.top_logprobs], 1)
        assert (actual - expected).abs().max() < 1e-5


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about NaN
def test_a_row_of_nan_gives_tokens_of_the_vocabulary():
    logits = randn(2, 100)
    logits[0] = torch.nan
    for result in run_both(compute_logprobs, logits, randint(0, 100, 2), 3):
        assert ((result.top_token_ids >= 0) & (result.top_token_ids < 100)).all()
        assert torch.equal(result.top_token_ids[1], logits[1].topk(3).indices)


# With the odd size, the rows of a step have every alignment.
@pytest.mark.gpu
@pytest.mark.parametrize("vocab_size", [4999, 129280])
def test_a_row_is_the_same_alone_and_at_every_place(vocab_size):
    all_logits = tied_logits(NUM_KINDS, vocab_size)
    settings = torch.tensor(SETTINGS, device=DEVICE)
    seeds = randint(0, 2**63 - 1, NUM_KINDS)
    positions = randint(0, 1 << 20, NUM_KINDS)

    def outputs(kinds, num_top):
        logits = all_logits[kinds]
        filtered = apply_filters(logits, *settings[kinds].split(1, 1))
        token_ids = sample_next_tokens(filtered, settings[:, 0], seeds, kinds, positions[kinds])
        result = compute_logprobs(logits, token_ids, num_top)
        top = result.top_token_ids[:, :5], result.top_logprobs[:, :5]
        return filtered, token_ids, result.logprobs, *top

    kinds = torch.arange(NUM_KINDS, device=DEVICE)
    alone = [outputs(kind, num_top=5) for kind in kinds.split(1)]
    expected = [torch.cat(parts) for parts in zip(*alone, strict=True)]
    # The sampler takes 256 rows at once, so only the small vocabulary needs the larger steps.
    for num_rows in [size for size in STEP_SIZES if size * vocab_size < 1 << 26]:
        for shift in range(NUM_KINDS):
            kinds = (torch.arange(num_rows, device=DEVICE) + shift) % NUM_KINDS
            for actual, by_kind in zip(outputs(kinds, num_top=20), expected, strict=True):
                assert torch.equal(actual, by_kind[kinds]), f"{num_rows} rows"


@pytest.mark.parametrize("vocab_size", [4999, gpu(129280)])
def test_filters_change_no_token_of_a_row_that_needs_none(vocab_size):
    logits = tied_logits(3, vocab_size)
    with use_kernels():
        filtered = apply_filters(logits, *torch.tensor(SETTINGS[:3], device=DEVICE).split(1, 1))
    assert torch.equal(filtered[:2], logits[:2])
    assert filtered[2].argmax() == logits[2].argmax()


@pytest.mark.gpu
def test_the_same_logits_give_the_same_answer_beside_any_settings():
    engine = engine_for(target=TRITON)
    logits = tied_logits(1, engine.config.vocab_size)
    settings = [
        dict(),
        dict(top_k=3, top_p=0.5),
        dict(temperature=1, logprobs=20),
        dict(temperature=2, top_p=0.9, logprobs=0),
        dict(temperature=1, frequency_penalty=-0.5, repetition_penalty=1.3),
        dict(temperature=1, logit_bias={7: 20}, min_tokens=4, stop_token_ids=[7]),
    ]
    jobs = [Job(IDS[:9], 12, seed=1, **params) for params in settings]
    with watch_logits(engine, lambda real: logits.repeat(len(real), 1)):
        for job, result in zip(jobs, run(engine, *jobs), strict=True):
            (alone,) = run(engine, job)
            assert (result.tokens, result.logprobs) == (alone.tokens, alone.logprobs)
