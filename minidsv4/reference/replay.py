"""Decoder replay: from which position the layers after the cut run a prompt.

The cut is the last KV source. Later layers keep nothing of a token but its window entry, so
decoding needs them only near the prompt's end. `model.drop_rows_before` leaves out the rest.
"""

from minidsv4.configs.deepseek_v41 import DeepseekV41Config
from minidsv4.configs.options import ReplayMode


def replay_start(config: DeepseekV41Config, mode: ReplayMode, prompt_length: int) -> int:
    window = config.sliding_window
    if mode == "off":
        return 0
    if mode == "bounded":
        # The first replayed rows see too short a window. DeepSeek trained the model to bear that.
        return max(0, prompt_length - window)
    # Each later layer carries the last row's dependence window - 1 positions further back.
    # DSpark reads a whole window of taps, even if no layer follows the cut.
    num_later_layers = config.num_hidden_layers - 1 - config.cut
    num_rows = max(window, 1 + num_later_layers * (window - 1))
    return max(0, prompt_length - num_rows)
