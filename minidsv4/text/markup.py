"""The special tokens that mark reasoning and tool calls, in each chat format."""

from dataclasses import dataclass

# A noncharacter, which Unicode sets aside for a program's internal use. It tells special tokens
# from text that merely spells them. In a prompt it goes inside such text, so that the tokenizer
# finds no token there. In an output it goes before each real token, where the parsers expect it.
SENTINEL = "\ufdd0"

THINKING_END = "</think>"
DSML = "｜DSML｜"  # the token in every tag of DeepSeek's tool calls

# The two tokens as they stand in a detokenized output.
MARKED_THINKING_END = SENTINEL + THINKING_END
MARKED_DSML = SENTINEL + DSML


@dataclass(frozen=True)
class DsmlTags:
    """The tag names that follow the DSML token."""

    calls: str  # of a block of calls
    invoke: str  # of one call
    parameter: str  # of one argument


V4_TAGS = DsmlTags(calls="tool_calls", invoke="invoke", parameter="parameter")
V41_TAGS = DsmlTags(calls=" calls", invoke=" invoke", parameter=" parameter")

# Harmony is gpt-oss's chat format.
HARMONY_STOP_TOKENS = ["<|return|>", "<|call|>"]
HARMONY_TOKENS = [
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
    *HARMONY_STOP_TOKENS,
]

# Llama 3.1 to 3.3 may write the first token before a call, and the second after it.
PYTHON_TAG = "<|python_tag|>"
END_OF_MESSAGE = "<|eom_id|>"
MARKED_PYTHON_TAG = SENTINEL + PYTHON_TAG
