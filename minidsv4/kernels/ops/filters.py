"""The filters, which take unlikely tokens out of a row's logits before it is sampled."""

import torch
from torch import Tensor

from minidsv4.kernels.dispatch import custom_op


@custom_op
def apply_filters(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> Tensor:
    """Top-k, then top-p among those, and min-p; each float32 [rows, 1]. The best token stays.

    `logits` is float32 [rows, vocabulary], and the result has -inf for the tokens that are dropped.
    Of equal logits, the lower token id ranks first.
    """
    ranked, order = logits.sort(descending=True, stable=True)
    outside_top_k = torch.arange(logits.shape[1], device=logits.device) >= top_k
    scaled = (ranked - ranked[:, :1]) / temperature.clamp(min=1e-20)
    probs = scaled.masked_fill_(outside_top_k, -torch.inf).softmax(1)
    outside_top_p = (probs.cumsum(1) - probs >= top_p) & (top_p < 1)
    below_min_p = probs < min_p * probs[:, :1]
    is_dropped = outside_top_k | outside_top_p | below_min_p
    is_dropped[:, 0].fill_(False)
    by_token = torch.empty_like(is_dropped).scatter_(1, order, is_dropped)
    return logits.masked_fill(by_token, -torch.inf)
