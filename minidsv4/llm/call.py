"""The requests of one call of the library, from the first step to the last."""

from minidsv4.engine.trace_tensors import LOGITS, ROUTED_EXPERTS, hidden_states_name
from minidsv4.llm.answers import Answer, PromptGroup
from minidsv4.llm.local import LocalEngine
from minidsv4.llm.remote import RemoteEngine
from minidsv4.text.output_processor import Completion

AnyEngine = LocalEngine | RemoteEngine


class Call:
    """Its answers are numbered prompt by prompt. Unless it is `streamed`, each has one delta."""

    def __init__(self, groups: list[PromptGroup], first_request_id: int, streamed: bool) -> None:
        self.groups = groups
        self.answers = [answer for group in groups for answer in group.answers]
        self.request_ids = range(first_request_id, first_request_id + len(self.answers))
        self.streamed = streamed
        self.num_unfinished = len(self.answers)
        self.num_output_tokens = 0

    def start(self, engine: AnyEngine) -> None:
        engine.add(self.request_ids.start, self.groups, self.streamed)

    def step(self, engine: AnyEngine) -> list[tuple[int, Completion]]:
        """The new deltas, each with its answer's number."""
        deltas = []
        for output in engine.step():
            index = output.request_id - self.request_ids.start
            answer = self.answers[index]
            self.num_output_tokens += len(output.tokens)
            finished = answer.process(output)
            if not finished and not self.streamed:
                continue
            delta = answer.take_delta()
            deltas.append((index, delta))
            if finished:
                if answer.params.wants_trace:
                    _add_trace(delta, answer, engine, output.request_id)
                engine.abort([output.request_id])  # The engine knows no stop strings.
                self.num_unfinished -= 1
        return deltas


def _add_trace(delta: Completion, answer: Answer, engine: AnyEngine, request_id: int) -> None:
    # The engine may have gone further, since a stop string can cut a run of accepted tokens.
    num_output_tokens = answer.processor.num_output_tokens
    tensors = engine.take_trace(
        request_id,
        num_positions=len(delta.prompt_token_ids) + num_output_tokens - 1,
        num_logits=answer.num_prompt_logprobs + num_output_tokens,
    )
    delta.logits = tensors.get(LOGITS)
    delta.routed_experts = tensors.get(ROUTED_EXPERTS)
    layer_ids = answer.params.return_hidden_states
    if layer_ids:
        delta.hidden_states = {i: tensors[hidden_states_name(i)] for i in layer_ids}
