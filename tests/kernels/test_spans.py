import pytest
import torch
from twins import DEVICE, both, randint

from minidsv4.kernels.spans import accept, recent_tokens, rows_of

# Three decodes with proposals, a prefill that ends, and one that lies wholly before its replay start.
PLAN = [[3, 1, 6, 2, 5, 0, 0], [4, 1, 6, 9, 5, 0, 0], [0, 0, 0, 6, 5, 0, 0], [0, 0, 0, 8, 5, 0, 0]]


@pytest.mark.parametrize("replay", [False, True])
def test_rows_of(replay):
    assert torch.equal(
        *both(rows_of, torch.tensor(PLAN, device=DEVICE), randint(0, 99, 7), 29, replay)
    )


def test_recent_tokens():
    tokens = randint(0, 99, 7, 20, dtype=torch.int32)
    assert torch.equal(*both(recent_tokens, tokens, randint(0, 7, 50), randint(0, 20, 50), 3))


@pytest.mark.parametrize("choices", [1, 2, 3])
def test_accept(choices):
    def accepted(chosen, tokens, length):
        kept = accept(chosen, torch.tensor(PLAN, device=DEVICE)[:, :5], tokens, length, 6)
        return torch.cat([kept.flatten(), tokens.flatten(), length])

    tokens, length = randint(0, choices, 7, 40, dtype=torch.int32), randint(0, 20, 7)
    assert torch.equal(*both(accepted, randint(0, choices, 12), tokens.clone, length.clone))
