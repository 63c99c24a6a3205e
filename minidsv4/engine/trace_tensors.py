"""A finished request's trace as named tensors, a form that can pass between processes."""

from torch import Tensor

from minidsv4.engine.trace import Trace

LOGITS = "logits"
ROUTED_EXPERTS = "routed_experts"


def hidden_states_name(layer_id: int) -> str:
    return f"hidden_states.{layer_id}"


def stack_trace(trace: Trace, num_positions: int, num_logits: int) -> dict[str, Tensor]:
    """What was recorded at the first `num_positions`, with logits for the last of those only."""
    positions = range(num_positions)
    by_layer = trace.stacked_hidden_states(positions)
    tensors = {hidden_states_name(layer_id): values for layer_id, values in by_layer.items()}
    if trace.logits:
        tensors[LOGITS] = trace.stacked_logits(positions[num_positions - num_logits :])
    if trace.topk_ids:
        tensors[ROUTED_EXPERTS] = trace.stacked_experts(positions)
    return tensors
