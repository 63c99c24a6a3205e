"""A seeded trace of conversations, as agents have them: a long history, and short turns on it."""

import random
from dataclasses import dataclass, field

from minidsv4.errors import StartupError

NUM_SHARED_HISTORIES = 2
MAX_TURNS = 16  # after which a new conversation takes its place
TURN_INTERVAL_SECONDS = 1.6  # the mean, within one conversation
SALT_TOKENS = 8
MIN_CONTEXT = 256


@dataclass(frozen=True)
class Turn:
    due_seconds: float  # from the start of the trace
    prompt_length: int  # Its prompt is so many of its conversation's first tokens.
    output_length: int
    seen_length: int  # So many of them were in an earlier prompt, and could be hits.


@dataclass
class Conversation:
    """Seeded tokens stand in for the answers, so that every server gets the same prompts."""

    token_ids: list[int]
    turns: list[Turn] = field(default_factory=list)


@dataclass(frozen=True)
class Trace:
    shared_histories: list[list[int]]  # Each conversation begins with one.
    conversations: list[Conversation]


@dataclass(frozen=True)
class Lengths:
    """In tokens. A message's and an answer's are drawn evenly from their ranges."""

    shared_history: int
    message: range
    answer: range


def fit_lengths(context: int) -> Lengths:
    """Half the context is the shared history, and `MAX_TURNS` turns fit into the other half."""
    if context < MIN_CONTEXT:
        raise StartupError(f"the serving case needs a context of {MIN_CONTEXT}, not {context}")
    turn = context // 2 // MAX_TURNS
    min_answer = max(2, turn // 64)  # One token would have no gap after it.
    max_answer = 3 * min_answer
    return Lengths(
        shared_history=context // 2,
        message=range(turn // 4, turn - max_answer + 1),
        answer=range(min_answer, max_answer + 1),
    )


def make_trace(load: float, duration: float, lengths: Lengths, vocab_size: int, seed: int) -> Trace:
    """`load` requests a second for `duration` seconds, which open conversations take in turn."""
    rng = random.Random(seed)
    vocabulary = range(vocab_size)
    shared_histories = []
    for _ in range(NUM_SHARED_HISTORIES):
        # The first tokens are not seeded. So no trace finds another's pages in the server's cache,
        # not even that of an earlier run with the same seed.
        salt = random.SystemRandom().choices(vocabulary, k=SALT_TOKENS)
        seeded = rng.choices(vocabulary, k=lengths.shared_history - SALT_TOKENS)
        shared_histories.append(salt + seeded)

    # Given their number, the arrivals of a Poisson process are uniform.
    num_requests = max(1, round(load * duration))
    due_times = sorted(rng.uniform(0, duration) for _ in range(num_requests))
    num_open = max(1, round(load * TURN_INTERVAL_SECONDS))
    conversations: list[Conversation] = []
    for slot in range(num_open):
        slot_times = due_times[slot::num_open]
        for first in range(0, len(slot_times), MAX_TURNS):
            history = shared_histories[len(conversations) % NUM_SHARED_HISTORIES]
            conversation = Conversation(list(history))
            seen_length = len(history)
            for due_seconds in slot_times[first : first + MAX_TURNS]:
                conversation.token_ids += rng.choices(vocabulary, k=rng.choice(lengths.message))
                turn = Turn(
                    due_seconds=due_seconds,
                    prompt_length=len(conversation.token_ids),
                    output_length=rng.choice(lengths.answer),
                    seen_length=seen_length,
                )
                conversation.turns.append(turn)
                conversation.token_ids += rng.choices(vocabulary, k=turn.output_length)
                seen_length = turn.prompt_length
            conversations.append(conversation)
    return Trace(shared_histories, conversations)
