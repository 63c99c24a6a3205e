"""The memory that holds keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from minidsv4.configs.deepseek_v41 import DeepseekV41Config
from minidsv4.kernels.ops.quantization import UNQUANTIZED, QuantFormat, QuantizedTensor
from minidsv4.mem_cache.translator import KVIndexTranslator, Space

# A step can need the compressor's state from so many positions before its first row: with V4's
# overlapping groups of 4, that of the end of the group before.
STATE_LOOK_BACK = 4


@dataclass(frozen=True)
class PoolLayout:
    translator: KVIndexTranslator
    num_pages: dict[Space, int]  # for requests; the sink's page comes on top
    dtype: torch.dtype  # of entries that are not quantised
    quantized: bool  # whether to use the model's own formats
    may_unify: bool = False


class BaseSWAKVPool:
    """Buffers in two id spaces. A pool without window layers leaves the window space empty."""

    def __init__(
        self, layout: PoolLayout, look_back: int, front_window_depth: int, window_depth: int
    ) -> None:
        self.layout = layout
        self.translator = layout.translator
        self.page_size = layout.translator.page_size
        self.look_back = look_back  # how many earlier positions of the window space a row may read
        # How many window layers a row passes one after the other: up to the cut, and in all. To
        # rebuild a lost window, each needs a look-back more of earlier rows.
        self.front_window_depth = front_window_depth
        self.window_depth = window_depth
        self.buffers: dict[Space, list[QuantizedTensor]] = {space: [] for space in Space}
        self.unified = False  # whether both spaces have the same buffers, so a page serves either

        # What a `Batch` must carry for the model.
        self.num_window_read_slots = 0
        self.compress_ratios: set[int] = set()
        self.state_ring_size = self.page_size  # the compressor states that a window page keeps

    def add_buffer(
        self,
        space: Space,
        width: int,
        format: QuantFormat = UNQUANTIZED,
        slots_per_page: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> QuantizedTensor:
        """[slots, width], by default with a slot for each position."""
        num_slots = (self.layout.num_pages[space] + 1) * (slots_per_page or self.page_size)
        buffer = QuantizedTensor.empty(
            (num_slots, width),
            format if self.layout.quantized else UNQUANTIZED,
            dtype or self.layout.dtype,
            self.translator.device,
        )
        self.buffers[space].append(buffer)
        return buffer

    def first_window_page(self, position: int) -> int:
        """Among its request's window pages, the first that the row at `position` can read."""
        return max(0, position - self.look_back) // self.page_size

    def page_bytes(self, space: Space) -> int:
        total = sum(buffer.nbytes for buffer in self.buffers[space])
        return total // (self.layout.num_pages[space] + 1)


class GroupedQueryKVPool(BaseSWAKVPool):
    """Each layer's keys and values, for its sliding window or else for the whole context.

    With as many layers of each kind, the pool can be unified: the n-th window layer uses the n-th
    full layer's buffer, on other pages.
    """

    def __init__(
        self, layout: PoolLayout, windows: Sequence[int | None], num_kv_heads: int, head_dim: int
    ) -> None:
        depth = sum(1 for window in windows if window)
        look_back = max(window or 0 for window in windows)
        super().__init__(layout, look_back, front_window_depth=depth, window_depth=depth)
        self.spaces = [Space.WINDOW if window else Space.FULL for window in windows]  # by layer
        is_balanced = self.spaces.count(Space.FULL) == self.spaces.count(Space.WINDOW)
        self.unified = layout.may_unify and is_balanced
        for space in self.spaces:
            if space == Space.FULL or not self.unified:
                self.add_buffer(space, 2 * num_kv_heads * head_dim)
        if self.unified:
            self.buffers[Space.WINDOW] = self.buffers[Space.FULL]

        unassigned = {space: iter(buffers) for space, buffers in self.buffers.items()}
        self.kv = [  # by layer
            next(unassigned[space]).data.view(-1, 2, num_kv_heads, head_dim)
            for space in self.spaces
        ]


@dataclass(frozen=True)
class KVFormats:
    window: QuantFormat
    compressed: QuantFormat
    index_keys: QuantFormat


class DeepseekKVPool(BaseSWAKVPool):
    """Window entries for every layer. For the KV sources also what their compressors make.

    `state_channels` has the width of each KV source's compressor state, by layer.
    """

    def __init__(
        self,
        layout: PoolLayout,
        config: DeepseekV41Config,
        num_layers: int,
        formats: KVFormats,
        state_channels: dict[int, int],
    ) -> None:
        super().__init__(
            layout,
            look_back=max(config.sliding_window, STATE_LOOK_BACK),
            front_window_depth=config.cut + 1,
            # All of DSpark's layers make their entries from the same taps, so they count as one.
            window_depth=min(num_layers, config.num_hidden_layers + 1),
        )
        self.num_window_read_slots = config.sliding_window
        self.compress_ratios = {config.compress_ratio(layer_id) for layer_id in state_channels}
        # A rejected block of proposals must not overwrite the states that the next step needs.
        self.state_ring_size = min(self.page_size, config.dspark_block_size + STATE_LOOK_BACK)

        self.window_kv = [
            self.add_buffer(Space.WINDOW, config.head_dim, formats.window)
            for _ in range(num_layers)
        ]
        self.compressed_kv: dict[int, QuantizedTensor] = {}
        self.index_keys: dict[int, QuantizedTensor] = {}
        self.compressor_states: dict[int, Tensor] = {}  # float32 [slots, 2, channels]
        for layer_id, channels in state_channels.items():
            ratio = config.compress_ratio(layer_id)
            entries_per_page = self.page_size // ratio
            self.compressed_kv[layer_id] = self.add_buffer(
                Space.FULL, config.head_dim, formats.compressed, entries_per_page
            )
            if layer_id in config.index_source_layer_ids:
                self.index_keys[layer_id] = self.add_buffer(
                    Space.FULL, config.index_head_dim, formats.index_keys, entries_per_page
                )
            if ratio > 1:
                states = self.add_buffer(
                    Space.WINDOW, 2 * channels, UNQUANTIZED, self.state_ring_size, torch.float32
                )
                self.compressor_states[layer_id] = states.data.view(-1, 2, channels)
