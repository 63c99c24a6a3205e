"""What becomes of a field that a route does not read.

Clients add fields every month, so such a field is ignored, and named once in the log. It is refused
only if it is plainly meant to change the answer.
"""

import logging
import threading
from collections.abc import Collection
from difflib import SequenceMatcher
from typing import Any

from minidsv4.errors import RequestError

logger = logging.getLogger(__name__)

MAX_LOGGED_NAMES = 1024
MAX_NAME_CHARS = 100

# These are known to leave an answer right when they are ignored, so even strict mode takes them.
HINTS = {
    # The hosted services' bookkeeping.
    "user",
    "metadata",
    "store",
    "service_tier",
    "speed",
    "inference_geo",
    "safety_identifier",
    "client_metadata",
    "request_id",
    # Caching and speed.
    "cache_control",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    "prediction",
    # Style.
    "verbosity",
    "display",
    "whitespace_pattern",
    "disable_any_whitespace",
    # Ways to shorten the history. The model reads all of it, or the request is refused.
    "context_management",
    "truncation",
    # The settings of hosted tools.
    "web_search_options",
    "max_tool_calls",
    "mcp_servers",
    "container",
}

# What a route without such a field cannot give, and the values that ask for nothing.
OFF: tuple[Any, ...] = (False, "", [], {})  # False equals 0.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    # Samplers.
    "best_of": (1,),
    "num_beams": (1,),
    "use_beam_search": OFF,
    "length_penalty": (1,),
    "do_sample": (True,),
    "typical_p": (1,),
    "tfs_z": (1,),
    "top_a": OFF,
    "top_n_sigma": (0, -1),
    "mirostat": OFF,
    "mirostat_mode": OFF,
    "dynatemp_range": OFF,
    "dry_multiplier": OFF,
    "xtc_probability": OFF,
    "no_repeat_ngram_size": OFF,
    "bad_words": OFF,
    "allowed_token_ids": OFF,
    "logits_processors": OFF,
    "structural_tag": OFF,
    # Parts of the prompt.
    "prompt": OFF,
    "prompt_token_ids": OFF,
    "prompt_embeds": OFF,
    "suffix": OFF,
    "system": OFF,
    "instructions": OFF,
    "documents": OFF,
    "conversation": OFF,
    "previous_response_id": OFF,
    "functions": OFF,
    "function_call": ("none", "auto"),
    "chat_template": OFF,
    "truncate_prompt_tokens": OFF,
    "add_special_tokens": OFF,
    "add_generation_prompt": (True,),
    "continue_final_message": OFF,
    "lora_path": OFF,
    # Parts of the response.
    "audio": OFF,
    "compaction": OFF,
    "moderation": OFF,
    "modalities": (["text"], []),
    "response_format": ({"type": "text"},),
    "echo": OFF,
    "logprobs": OFF,
    "top_logprobs": OFF,
    "prompt_logprobs": (),
    "return_token_ids": OFF,
    "return_token_strs": OFF,
    "return_tokens_as_token_ids": OFF,
    "include_stop_str_in_output": OFF,
    "skip_special_tokens": (True,),
}

# The names that other APIs have for a field. Each route reads some of a group.
SYNONYMS = [
    ("max_tokens", "max_output_tokens", "max_completion_tokens", "max_new_tokens", "n_predict"),
    ("min_tokens", "min_new_tokens"),
    ("stop", "stop_sequences"),
    ("temperature", "temp"),
    ("repetition_penalty", "repeat_penalty"),
    ("seed", "random_seed"),
    ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    ("structured_outputs", "json_schema", "regex", "grammar", "ebnf"),
]

_logged_names: set[str] = set()
_lock = threading.Lock()


def log_ignored(name: str) -> None:
    """Name a field, an item or a tool in the log, the first time that it is ignored."""
    name = name[:MAX_NAME_CHARS]
    with _lock:
        if name in _logged_names or len(_logged_names) == MAX_LOGGED_NAMES:
            return
        _logged_names.add(name)
        # The name is a client's text. Its escaped form can neither end a line nor steer a terminal.
        logger.warning("Ignoring %a in this and later requests", name)
        if len(_logged_names) == MAX_LOGGED_NAMES:
            logger.warning("Further ignored fields will not be named")


def log_unread_fields(location: str, fields: dict[str, Any], read: Collection[str]) -> None:
    """For the objects that stay plain JSON, such as messages. Strict mode takes theirs too."""
    for name, value in fields.items():
        if value is not None and name not in read:
            log_ignored(f"{location}.{name}")


def ignore_or_refuse(
    name: str, value: Any, *, location: str, guarded_names: Collection[str], strict: bool
) -> None:
    """Decide on one field that is not read. A near miss of one of `guarded_names` is refused."""
    path = f"{location}.{name}" if location else name
    if name not in HINTS:
        refusal = f"{path[:MAX_NAME_CHARS]}: this field is not supported"
        if name in UNSUPPORTED:
            if value not in UNSUPPORTED[name]:
                raise RequestError(refusal)
        elif intended := _intended_name(name, guarded_names):
            raise RequestError(f"{refusal}; did you mean {intended}?")
        elif strict:
            raise RequestError(refusal)
    log_ignored(path)


def _intended_name(name: str, guarded_names: Collection[str]) -> str | None:
    if len(name) > MAX_NAME_CHARS:
        return None
    letters = _letters(name)
    candidates = [
        known
        for group in SYNONYMS
        if letters in map(_letters, group)
        for known in group
        if known in guarded_names
    ]
    candidates += [known for known in guarded_names if _letters(known) == letters]
    candidates += [known for known in guarded_names if _is_typo(letters, _letters(known))]
    return candidates[0] if candidates else None


def _letters(name: str) -> str:
    """`topP` and `top-p` have the letters of `top_p`."""
    return name.lower().replace("_", "").replace("-", "")


def _is_typo(written: str, known: str) -> bool:
    """Whether one letter is wrong, missing, added or moved; in a long name, two."""
    max_edits = 1 if len(known) < 8 else 2
    if len(known) < 4 or abs(len(written) - len(known)) > max_edits:
        return False
    blocks = SequenceMatcher(None, written, known).get_matching_blocks()
    return max(len(written), len(known)) - sum(block.size for block in blocks) <= max_edits
