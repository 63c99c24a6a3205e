import pytest
from kernel_helpers import assert_agree, both_sizes, gpu, randn, run_both

from minidsv4.kernels.ops.engram import engram_gate


@both_sizes
@pytest.mark.parametrize("num_rows", [1, 19, gpu(1000)])
def test_engram_gate(sizes, num_rows):
    streams = randn(num_rows, 4, sizes.hidden, dtype=sizes.dtype)
    keys_and_value = randn(num_rows, 5, sizes.hidden, dtype=sizes.dtype)
    assert_agree(*run_both(engram_gate, streams, keys_and_value, randn(4, sizes.hidden), 1e-20))
