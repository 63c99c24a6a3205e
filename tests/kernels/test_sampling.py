import pytest
import torch
from kernel_helpers import DEVICE, gpu, randint, randn, run_both

from minidsv4.kernels.ops.sampling import gumbel_sample


@pytest.mark.parametrize("vocab_size", [3000, gpu(129280)])
def test_gumbel_sample(vocab_size):
    logits = randn(12, vocab_size)
    logits[0, [5, 77, 2500]] = 9  # a greedy tie, within a tile and across tiles
    logits[1, :2100] = -torch.inf  # a whole tile is masked
    temperature = torch.tensor([0, 0.5, 1, 4] * 3, device=DEVICE)
    seeds = randint(0, 2**63 - 1, 12)
    positions = randint(0, 1 << 20, 12)
    assert torch.equal(*run_both(gumbel_sample, logits, temperature, seeds, positions))
