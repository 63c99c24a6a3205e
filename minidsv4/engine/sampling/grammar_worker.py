"""The processes that run llguidance.

llguidance checks its own limits only between operations, and a single one, in the compiler or in
any later mask, can take minutes and gigabytes. A thread could not be stopped there. So this process
loads the vocabulary once, and forks a worker for each socket that it is sent. The kernel ends a
worker that outruns its CPU time or memory, and closing its socket cancels it.
"""

import contextlib
import json
import os
import resource
import select
import signal
import socket
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import msgspec

from minidsv4.configs.files import read_json
from minidsv4.errors import StartupError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MEMORY_BYTES = 512 << 20  # for a grammar and its matchers
# A step waits for its masks. Their CPU time comes out of an allowance, which each mask refills.
MASK_ALLOWANCE_SECONDS = 0.5
MASK_REFILL_SECONDS = 0.01
# The compiler recurses along chains of `$ref`, and overflows a usual stack.
STACK_BYTES = 256 << 20
# Where cores are short, a worker then gets a third of the time that the engine does.
NICENESS = 5


class Compile(msgspec.Struct, tag=True):
    grammar: str
    cpu_seconds: float


class ComputeMasks(msgspec.Struct, tag=True):
    grammar_index: int  # in the order of compilation
    matcher_id: int  # a new id starts at the grammar's beginning
    new_token_ids: list[int]  # the output since this matcher's previous masks
    proposals: list[int]
    released_ids: list[int]  # matchers that are no longer needed


class Reply(msgspec.Struct):
    masks: list[bytes]
    error: str | None = None


class _TextOnlyTokenizer:
    """What `TokenizerWrapper` reads. llguidance tokenises the text that a grammar forces, and
    would make a special token of its spelling, which the same grammar then forbids.
    """

    bos_token_id = None

    def __init__(self, base: "LLTokenizer") -> None:
        self.base = base
        self.eos_token_id = base.eos_token
        self.tokens = [base.decode_bytes([token_id]) for token_id in range(base.vocab_size)]
        self.special_token_ids = list(filter(base.is_special_token, range(base.vocab_size)))

    def __call__(self, text: bytes) -> list[int]:
        token_ids = []
        for token_id in self.base.tokenize_bytes(text):
            if self.base.is_special_token(token_id):
                token_ids += self.base.greedy_tokenize(self.tokens[token_id].decode())
            else:
                token_ids.append(token_id)
        return token_ids


def load_vocabulary(folder: Path, vocab_size: int, eos_token_ids: list[int]) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    content = read_json(folder / "tokenizer.json")
    # Added tokens are markup, which only a grammar that names them allows.
    for added in content.setdefault("added_tokens", []):
        added["special"] |= not added["content"].isspace()
    base = LLTokenizer(json.dumps(content), vocab_size, eos_token_ids, slices=[])
    return LLTokenizer(TokenizerWrapper(_TextOnlyTokenizer(base)), eos_token=eos_token_ids)


class GrammarWorker:
    """Answers one socket's commands, in order."""

    def __init__(self, vocabulary: "LLTokenizer") -> None:
        self.vocabulary = vocabulary
        self.grammars: list[LLMatcher] = []  # each at its beginning
        self.matchers: dict[int, LLMatcher] = {}
        self.mask_allowance = MASK_ALLOWANCE_SECONDS

    def compile(self, command: Compile) -> Reply:
        from llguidance import LLMatcher

        _limit_memory_growth(MEMORY_BYTES)
        _limit_cpu_time(command.cpu_seconds)
        grammar = LLMatcher.grammar_from_lark(command.grammar)
        matcher = LLMatcher(self.vocabulary, grammar, log_level=0)
        matcher.compute_bitmask()  # the first mask is the slowest, and shows some errors
        self.grammars.append(matcher)
        return Reply([], _error_of(matcher))

    def compute_masks(self, command: ComputeMasks) -> Reply:
        _limit_cpu_time(self.mask_allowance)
        start = time.process_time()
        for matcher_id in command.released_ids:
            self.matchers.pop(matcher_id, None)
        if command.matcher_id not in self.matchers:
            self.matchers[command.matcher_id] = self.grammars[command.grammar_index].deep_copy()
        matcher = self.matchers[command.matcher_id]
        for token_id in command.new_token_ids:
            if not matcher.is_stopped():  # else the token is EOS
                matcher.consume_token(token_id)
        masks = _masks_along(matcher, command.proposals)

        unspent = max(0, self.mask_allowance - (time.process_time() - start))
        refill = MASK_REFILL_SECONDS * len(masks)
        self.mask_allowance = min(MASK_ALLOWANCE_SECONDS, unspent + refill)
        return Reply(masks, _error_of(matcher))


def _masks_along(matcher: "LLMatcher", proposals: list[int]) -> list[bytes]:
    """The mask before each proposal, and after the last.

    It stops at a proposal that the grammar forbids, since the rest will be rejected anyway.
    """
    masks = [matcher.compute_bitmask()]
    if proposals:
        matcher = matcher.deep_copy()
    for token_id in proposals:
        if not matcher.try_consume_tokens([token_id]):
            break
        masks.append(matcher.compute_bitmask())
    return masks


def _error_of(matcher: "LLMatcher") -> str | None:
    first_line, _, _ = matcher.get_error().partition("\n")  # the rest quotes grammar and output
    return first_line[:500] if matcher.is_error() else None


def _limit_cpu_time(seconds: float) -> None:
    """SIGPROF ends the process. Unlike the clock's time, CPU time does not depend on the load."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _limit_memory_growth(num_bytes: int) -> None:
    if sys.platform != "linux":
        return
    num_pages = int(Path("/proc/self/statm").read_text().split()[0])
    limit = num_pages * resource.getpagesize() + num_bytes
    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    if hard_limit != resource.RLIM_INFINITY:
        limit = min(limit, hard_limit)
    resource.setrlimit(resource.RLIMIT_AS, (limit, hard_limit))


def _answer_commands(connection: Connection, vocabulary: "LLTokenizer | str") -> NoReturn:
    """`vocabulary` is the cause, if it could not be loaded."""
    decoder = msgspec.msgpack.Decoder(Compile | ComputeMasks)
    try:
        worker = None if isinstance(vocabulary, str) else GrammarWorker(vocabulary)
        while True:
            command = decoder.decode(connection.recv_bytes())
            if worker is None:
                reply = Reply([], error=str(vocabulary))
            elif isinstance(command, Compile):
                reply = worker.compile(command)
            else:
                reply = worker.compute_masks(command)
            connection.send_bytes(msgspec.msgpack.encode(reply))
    finally:
        os._exit(0)


def _run_worker(fd: int, vocabulary: "LLTokenizer | str") -> NoReturn:
    try:
        # A breach is the request's error, and leaves neither a core dump nor lines in the log.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        with contextlib.suppress(OSError):
            # If the whole machine runs out of memory, Linux is to end workers first.
            Path("/proc/self/oom_score_adj").write_text("1000")
        threading.stack_size(STACK_BYTES)
        threading.Thread(target=_answer_commands, args=(Connection(fd), vocabulary)).start()
        hangup = select.poll()
        hangup.register(fd, select.POLLHUP)
        hangup.poll()
    finally:
        os._exit(0)


def main() -> None:
    fd, folder, vocab_size, *eos_token_ids = sys.argv[1:]
    vocabulary: LLTokenizer | str
    try:
        vocabulary = load_vocabulary(Path(folder), int(vocab_size), list(map(int, eos_token_ids)))
    except (ImportError, StartupError, ValueError) as error:
        vocabulary = str(error)
    os.nice(NICENESS)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Workers then leave no zombies.
    with socket.socket(fileno=int(fd)) as control:
        while True:
            _, fds, _, _ = socket.recv_fds(control, bufsize=1, maxfds=1)
            if not fds:
                return  # The engine is gone.
            with contextlib.suppress(OSError):  # If no process can be had, one request fails.
                if os.fork() == 0:
                    control.close()
                    _run_worker(fds[0], vocabulary)
            os.close(fds[0])


if __name__ == "__main__":
    main()
