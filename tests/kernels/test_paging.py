from dataclasses import replace

import pytest
import torch
from kernel_helpers import randint, run_both, shuffled_page_table

from minidsv4.kernels.ops.paging import lookup_slots, lookup_window


@pytest.mark.parametrize("ring_size", [0, 3])
@pytest.mark.parametrize("missing", [-1, 0])
def test_lookup_slots(ring_size, missing):
    page_table = shuffled_page_table(randint(0, 4, 9), num_pages=5, page_size=4)
    page_table = replace(page_table, ring_size=ring_size)
    assert torch.equal(*run_both(lookup_slots, randint(-9, 40, 9, 130), page_table, missing))


@pytest.mark.parametrize("has_first", [False, True])
def test_lookup_window(has_first):
    page_table = shuffled_page_table(randint(0, 4, 9), num_pages=40, page_size=4)
    first = randint(0, 99, 4) if has_first else None
    assert torch.equal(*run_both(lookup_window, randint(0, 200, 9), 133, page_table, first))
