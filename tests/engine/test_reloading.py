"""Replacing the weights of a running engine."""

import pytest
import torch
from helpers.checkpoints import IDS, model_of, variant, with_tensors
from helpers.engines import PADDED, TRITON, engine_for
from helpers.jobs import Job, run
from helpers.oracles import assert_same

from minidsv4.engine.startup.reloading import check_weights
from minidsv4.errors import StartupError
from minidsv4.model.footprint import find_all
from minidsv4.model.loading.sources import SafetensorsFolder

JOB = Job(IDS[:30], 8)


def with_rows_rolled(tensors):
    """Every tensor changes, and stays a sensible one."""
    return {
        name: x.view(torch.uint8).roll(x.element_size() * x[0].numel()).view(x.dtype)
        for name, x in tensors.items()
    }


@pytest.mark.parametrize(
    ("target", "pool"),
    [target.param(pool) for target in (PADDED, TRITON) for pool in ("v41", "v4", "unified")],
)
@pytest.mark.sample("v41")
def test_new_weights_give_the_answers_of_a_fresh_engine(target, pool):
    original, needed = model_of(pool)
    options = dict(proposals=3) | needed
    changed = with_tensors(with_rows_rolled, original)
    engine = engine_for(variant(original), target, **options)  # of its own, since it will change
    weights = find_all([engine.model, engine.runner.stages.drafter], torch.Tensor)
    addresses = [weight.data_ptr() for weight in weights]
    (before,) = run(engine, JOB)

    engine.load_weights(str(changed))
    (after,) = run(engine, JOB)
    (fresh,) = run(engine_for(changed, target, **options), JOB)
    assert after == fresh and after.tokens != before.tokens  # the drafter's runs too, and no hit
    assert [weight.data_ptr() for weight in weights] == addresses

    engine.load_weights(dict(SafetensorsFolder(original)))
    assert run(engine, JOB) == [before]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"mtp.2.norm.weight": None}, "lacks the tensor mtp.2.norm.weight"),
        ({"norm.weight": torch.ones(3)}, "norm.weight is torch.float32 [3]"),
        ({"extra": torch.ones(3)}, "does not use: extra"),
    ],
)
def test_checking_names_a_wrong_tensor_and_changes_nothing(change, words):
    original, _ = model_of("v41")
    engine = engine_for(original, proposals=3)
    (before,) = run(engine, JOB)
    tensors = with_rows_rolled(dict(SafetensorsFolder(original))) | change
    wrong = {name: x for name, x in tensors.items() if x is not None}
    with pytest.raises(StartupError) as caught:
        check_weights(engine.options, engine.config, wrong)
    assert words in str(caught.value)
    assert_same(run(engine, JOB)[0], before)
