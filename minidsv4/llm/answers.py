"""A call's prompts, and how the engine's outputs for each become `Completion`s."""

from dataclasses import dataclass

from minidsv4.configs.sampling import SamplingParams
from minidsv4.engine.outputs import Output
from minidsv4.text.output_processor import Completion, OutputProcessor


class Answer:
    """One completion, while it grows."""

    def __init__(self, processor: OutputProcessor, params: SamplingParams) -> None:
        self.processor = processor
        self.params = params
        self.num_prompt_logprobs = 0

    def process(self, output: Output) -> bool:
        """Take one step's output. True once the answer has ended."""
        self.num_prompt_logprobs += len(output.prompt_logprobs)
        return self.processor.process(output)

    def take_delta(self) -> Completion:
        """What was added since the last call."""
        return self.processor.take_delta()


@dataclass(frozen=True)
class PromptGroup:
    """One prompt, with its `params.n` answers."""

    token_ids: list[int]
    params: SamplingParams
    answers: list[Answer]
