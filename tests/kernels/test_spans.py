import pytest
import torch
from kernel_helpers import DEVICE, randint, run_both

from minidsv4.kernels.ops.spans import SpanTable, accept_tokens, expand_spans, token_history


@pytest.fixture
def spans():
    """Three decodes, a prefill that ends, and one that lies wholly before its replay start."""
    request_indices = [3, 1, 6, 2, 5, 0, 0]
    num_rows = [4, 1, 6, 9, 5, 0, 0]
    num_skipped = [0, 0, 0, 6, 5, 0, 0]
    num_rebuilding = [0, 0, 0, 7, 2, 0, 0]
    num_unsampled = [0, 0, 0, 8, 5, 0, 0]
    fields = [request_indices, num_rows, num_skipped, num_rebuilding, num_unsampled]
    return SpanTable(*torch.tensor(fields, device=DEVICE))


@pytest.mark.parametrize("only_replay", [False, True])
@pytest.mark.parametrize(("added_rows", "size"), [(0, 25), (0, 29), (1100, 1700)])
def test_expand_spans(spans, only_replay, added_rows, size):
    spans.num_rows[3] += added_rows
    actual, expected = run_both(expand_spans, spans, randint(0, 99, 7), size, only_replay)
    for name, tensor in vars(actual).items():
        assert torch.equal(tensor, getattr(expected, name))
        assert tensor.data_ptr() % 16 == 0


def test_token_history():
    token_ids = randint(0, 99, 7, 20, dtype=torch.int32)
    request_indices = randint(0, 7, 50)
    positions = randint(0, 20, 50)
    assert torch.equal(*run_both(token_history, token_ids, request_indices, positions, 3))


@pytest.mark.parametrize("vocab_size", [1, 2, 3])
def test_accept_tokens(spans, vocab_size):
    def state_after(sampled, token_ids, num_computed):
        kept = accept_tokens(sampled, spans, 5, token_ids, num_computed, max_sampled=6)
        return torch.cat([kept.flatten(), token_ids.flatten(), num_computed])

    token_ids = randint(0, vocab_size, 7, 40, dtype=torch.int32)
    num_computed = randint(0, 20, 7)
    sampled = randint(0, vocab_size, 12)
    assert torch.equal(*run_both(state_after, sampled, token_ids.clone, num_computed.clone))
