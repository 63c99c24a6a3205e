from dataclasses import replace

import pytest
import torch
from kernel_helpers import randint, run_both, shuffled_page_table

from minidsv4.kernels.ops.paging import lookup_slots


@pytest.mark.parametrize("ring_size", [0, 3])
@pytest.mark.parametrize("missing", [-1, 0])
def test_lookup_slots(ring_size, missing):
    page_table = shuffled_page_table(randint(0, 4, 9), num_pages=5, page_size=4)
    page_table = replace(page_table, ring_size=ring_size)
    assert torch.equal(*run_both(lookup_slots, randint(-9, 40, 9, 130), page_table, missing))
