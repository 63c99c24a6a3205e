"""The memory that holds keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from minidsv4.configs.deepseek import DeepseekV41Config
from minidsv4.kernels.formats import PLAIN, Format, Packed
from minidsv4.mem_cache.translator import KVIndexTranslator, Space


@dataclass(frozen=True)
class PoolLayout:
    translator: KVIndexTranslator
    pages: dict[Space, int]  # for requests; the sink's page comes on top
    dtype: torch.dtype  # of entries that are not rounded
    rounded: bool  # whether to use the model's own formats
    may_unify: bool = False


class BaseSWAKVPool:
    """Buffers in two id spaces. A pool without window layers leaves the window space empty."""

    unified = False  # whether both spaces have the same buffers, so that a page serves either

    def __init__(self, layout: PoolLayout, window: int, look_back: int) -> None:
        self.layout = layout
        self.translator = layout.translator
        self.page_size = layout.translator.page_size
        self.window = window  # how many window slots a batch lists for each row
        self.look_back = look_back  # how many earlier positions of the window space a row may read
        self.buffers: dict[Space, list[Packed]] = {space: [] for space in Space}
        self.ratios: set[int] = set()  # of compression
        self.ring = self.page_size  # how many positions of a window page keep a compressor's state

    def allocate(
        self,
        space: Space,
        width: int,
        format: Format = PLAIN,
        entries: int = 0,
        dtype: torch.dtype | None = None,
    ) -> Packed:
        """A buffer with so many `entries` in a page, or one for each position."""
        slots = (self.layout.pages[space] + 1) * (entries or self.page_size)
        format = format if self.layout.rounded else PLAIN
        buffer = Packed.empty(
            (slots, width), format, dtype or self.layout.dtype, self.translator.tables.device
        )
        self.buffers[space].append(buffer)
        return buffer

    def page_bytes(self, space: Space) -> int:
        return sum(buffer.nbytes for buffer in self.buffers[space]) // (
            self.layout.pages[space] + 1
        )


class GroupedQueryKVPool(BaseSWAKVPool):
    """For plain attention: each layer's keys, then its values, for its window or else the whole context.

    With as many layers of each kind, the n-th window layer can use the n-th full layer's buffer.
    """

    def __init__(
        self, layout: PoolLayout, windows: Sequence[int | None], heads: int, head_dim: int
    ) -> None:
        super().__init__(layout, window=0, look_back=max(window or 0 for window in windows))
        self.spaces = [Space.WINDOW if window else Space.FULL for window in windows]
        self.unified = layout.may_unify and self.spaces.count(Space.FULL) == self.spaces.count(
            Space.WINDOW
        )
        for space in self.spaces:
            if space == Space.FULL or not self.unified:
                self.allocate(space, 2 * heads * head_dim)
        if self.unified:
            self.buffers[Space.WINDOW] = self.buffers[Space.FULL]
        unused = {space: iter(buffers) for space, buffers in self.buffers.items()}
        self.layers = [
            next(unused[space]).data.view(-1, 2, heads, head_dim) for space in self.spaces
        ]


class Formats(NamedTuple):
    window: Format
    compressed: Format
    keys: Format


class DeepseekKVPool(BaseSWAKVPool):
    """Window entries for every layer; compressed entries, index keys and the compressor's states for the KV sources.

    A step can need the states from 4 positions back, and a rejected block of proposals must not overwrite those.
    """

    def __init__(
        self,
        layout: PoolLayout,
        c: DeepseekV41Config,
        layers: int,
        formats: Formats,
        channels: dict[int, int],
    ) -> None:
        super().__init__(layout, c.sliding_window, look_back=max(c.sliding_window, 4))
        self.ratios, self.ring = (
            set(map(c.ratio, channels)),
            min(self.page_size, c.dspark_block_size + 4),
        )
        self.windows = [
            self.allocate(Space.WINDOW, c.head_dim, formats.window) for _ in range(layers)
        ]
        self.entries: dict[int, Packed] = {}
        self.index_keys: dict[int, Packed] = {}
        self.states: dict[int, Tensor] = {}
        for layer, count in channels.items():
            entries = self.page_size // c.ratio(layer)
            self.entries[layer] = self.allocate(Space.FULL, c.head_dim, formats.compressed, entries)
            if c.selects(layer):
                self.index_keys[layer] = self.allocate(
                    Space.FULL, c.index_head_dim, formats.keys, entries
                )
            if c.ratio(layer) > 1:
                states = self.allocate(Space.WINDOW, 2 * count, PLAIN, self.ring, torch.float32)
                self.states[layer] = states.data.view(-1, 2, count)
