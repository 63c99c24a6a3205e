"""Finds stop strings in a text that arrives in pieces."""


class StopStringMatcher:
    """Releases text up to the first stop string, and holds back what may yet become one.

    As in vLLM, a stop string that ends within the first `min_tokens` tokens is ordinary text.
    """

    def __init__(self, stop_strings: list[str], min_tokens: int = 0) -> None:
        self._min_tokens = min_tokens
        self._num_tokens = 0
        self._stop_strings = stop_strings
        self._first_chars = {stop[0] for stop in stop_strings}
        self._released: list[str] = []
        self._held_back = ""

    def feed(self, text: str, num_tokens: int) -> bool:
        """Take the next piece of text. True if it completes a stop string."""
        self._num_tokens += num_tokens
        if not self._held_back and self._first_chars.isdisjoint(text):
            self._released.append(text)
            return False
        text = self._held_back + text
        stop_start = self._find_stop(text) if self._num_tokens > self._min_tokens else None
        if stop_start is not None:
            self._released.append(text[:stop_start])
            self._held_back = ""
            return True
        partial_start = self._find_partial_stop(text)
        self._released.append(text[:partial_start])
        self._held_back = text[partial_start:]
        return False

    def take_text(self, finished: bool) -> str:
        """The text released since the last call. A finished output holds nothing back."""
        text = "".join(self._released)
        self._released = []
        return text + self._held_back if finished else text

    def _find_stop(self, text: str) -> int | None:
        """The start of the stop string that ends first, which no split into tokens can change."""
        matches = []
        for stop in self._stop_strings:
            # One that lies wholly in the text held back has ended before `min_tokens`.
            start = text.find(stop, max(0, len(self._held_back) - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start))
        if not matches:
            return None
        _, start = min(matches)
        return start

    def _find_partial_stop(self, text: str) -> int:
        """The start of the longest suffix that begins a stop string, or else `len(text)`."""
        for start, char in enumerate(text):
            if char in self._first_chars:
                suffix = text[start:]
                if any(stop.startswith(suffix) for stop in self._stop_strings):
                    return start
        return len(text)
