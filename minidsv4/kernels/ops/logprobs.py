"""The logprobs that a request is given: of its tokens, and of the likeliest alternatives."""

from dataclasses import dataclass

from torch import Tensor

from minidsv4.kernels.dispatch import custom_op


@dataclass(frozen=True)
class LogprobTensors:
    logprobs: Tensor  # float32 [rows] of the row's next token
    top_token_ids: Tensor  # int64 [rows, k], best first
    top_logprobs: Tensor  # float32 [rows, k]


@custom_op
def compute_logprobs(logits: Tensor, token_ids: Tensor, num_top: int) -> LogprobTensors:
    """`logits` is float32 [rows, vocabulary] and finite, and `token_ids` is int64 [rows].

    Of equal logits, the lower token id ranks first. So a row's first alternatives are the same for
    any `num_top`.
    """
    # `topk` breaks ties anyhow, so it only finds the few tokens that are worth a stable sort.
    thresholds = logits.topk(max(num_top, 1)).values[:, -1:]
    (candidates,) = (~(logits < thresholds).all(0)).nonzero(as_tuple=True)
    order = logits[:, candidates].sort(descending=True, stable=True).indices
    top_token_ids = candidates[order[:, :num_top]]

    logprobs = logits.log_softmax(1)
    return LogprobTensors(
        logprobs=logprobs.gather(1, token_ids[:, None])[:, 0],
        top_token_ids=top_token_ids,
        top_logprobs=logprobs.gather(1, top_token_ids),
    )
