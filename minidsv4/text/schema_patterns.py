"""Takes the patterns that a grammar cannot enforce out of tools' schemas.

Tools are written for JavaScript's or Python's regular expressions, and a user cannot change those
of an agent. One look-ahead must not keep the tool from being called.
"""

import json
import re
from typing import Any

# These map names to schemas, so their keys are no keywords.
SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
# These hold data, in which "pattern" is no keyword.
DATA_KEYWORDS = {"const", "enum", "default", "examples"}
# Patterns are tried in the server's process, without the limits of a grammar's worker. So only
# this much is tried for a request. The rest stays in the schema, for the worker to judge.
MAX_PATTERNS = 256
MAX_PATTERN_CHARS = 8192
# Folding the case of a large class takes milliseconds, and has no bearing on support.
IGNORE_CASE_FLAG = re.compile(r"(\?[a-zA-Z-]{0,7}?)i(?=[a-zA-Z-]{0,7}[:)])")


class PatternFilter:
    """Filters the schemas of one request."""

    def __init__(self) -> None:
        self._is_supported: dict[str, bool] = {}
        self._num_chars_tried = 0

    def apply(self, schema: Any) -> Any:
        """A copy of `schema` without the patterns that llguidance refuses."""
        if isinstance(schema, list):
            return [self.apply(item) for item in schema]
        if not isinstance(schema, dict):
            return schema
        filtered = {}
        for keyword, value in schema.items():
            if keyword in SCHEMA_MAPS and isinstance(value, dict):
                filtered[keyword] = {name: self.apply(member) for name, member in value.items()}
            else:
                filtered[keyword] = value if keyword in DATA_KEYWORDS else self.apply(value)

        pattern = schema.get("pattern")
        if isinstance(pattern, str) and not self._keeps(pattern):
            del filtered["pattern"]
        key_patterns = schema.get("patternProperties")
        if isinstance(key_patterns, dict) and not all(map(self._keeps, key_patterns)):
            # The properties that the patterns allowed would count as additional ones.
            del filtered["patternProperties"]
            filtered.pop("additionalProperties", None)
        return filtered

    def _keeps(self, pattern: str) -> bool:
        if pattern not in self._is_supported:
            num_chars = self._num_chars_tried + len(pattern)
            if len(self._is_supported) == MAX_PATTERNS or num_chars > MAX_PATTERN_CHARS:
                return True
            self._num_chars_tried = num_chars
            self._is_supported[pattern] = _compiles(pattern)
        return self._is_supported[pattern]


def _compiles(pattern: str) -> bool:
    from llguidance import LLMatcher

    # The flag's place is taken by another that is harmless, since a group of flags cannot be empty.
    case_sensitive = IGNORE_CASE_FLAG.sub(r"\1R", pattern)
    schema = json.dumps({"type": "string", "pattern": case_sensitive})
    error = LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(f"start: %json {schema}"))
    return not error
