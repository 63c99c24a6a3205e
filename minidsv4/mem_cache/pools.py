"""The memory that holds keys and values."""

from dataclasses import dataclass

import torch

from minidsv4.configs.model import DeepseekV41Config
from minidsv4.errors import StartupError
from minidsv4.kernels.formats import COMPRESSED, INDEX, PLAIN, WINDOW, Format, Packed
from minidsv4.mem_cache.translator import KVIndexTranslator, Space


@dataclass(frozen=True)
class PoolLayout:
    translator: KVIndexTranslator
    pages: dict[Space, int]  # for requests; the sink's page comes on top
    dtype: torch.dtype  # of entries that are not rounded
    rounded: bool  # whether to use the model's own formats


class BaseSWAKVPool:
    """Buffers in two id spaces. A pool without window layers leaves the window space empty."""

    def __init__(self, layout: PoolLayout, window: int, look_back: int) -> None:
        self.layout = layout
        self.translator = layout.translator
        self.page_size = layout.translator.page_size
        self.window = window
        self.look_back = look_back  # how many earlier positions of the window space a row may read
        self.buffers: dict[Space, list[Packed]] = {space: [] for space in Space}

    def allocate(
        self, space: Space, width: int, format: Format = PLAIN, ratio: int = 1, dtype: torch.dtype | None = None
    ) -> Packed:
        """A buffer with one entry for every `ratio` positions."""
        if self.page_size % ratio:
            raise StartupError(f"--block-size {self.page_size} is no multiple of the compression ratio {ratio}")
        slots = (self.layout.pages[space] + 1) * self.page_size // ratio
        format = format if self.layout.rounded else PLAIN
        buffer = Packed.empty((slots, width), format, dtype or self.layout.dtype, self.translator.tables.device)
        self.buffers[space].append(buffer)
        return buffer

    def page_bytes(self, space: Space) -> int:
        return sum(buffer.nbytes for buffer in self.buffers[space]) // (self.layout.pages[space] + 1)


class GroupedQueryKVPool(BaseSWAKVPool):
    """For plain attention: each layer's keys, then its values, for the whole context."""

    def __init__(self, layout: PoolLayout, layers: int, heads: int, head_dim: int) -> None:
        super().__init__(layout, window=0, look_back=0)
        self.layers = [
            self.allocate(Space.FULL, 2 * heads * head_dim).data.view(-1, 2, heads, head_dim) for _ in range(layers)
        ]


class DeepseekKVPool(BaseSWAKVPool):
    """Window entries for every layer; compressed entries and index keys for the KV sources."""

    def __init__(self, layout: PoolLayout, config: DeepseekV41Config, layers: int) -> None:
        ratios = {layer: config.ratio(layer) for layer in config.kv_source_layer_ids}
        super().__init__(layout, config.sliding_window, look_back=max(config.sliding_window, *ratios.values()))
        width = config.head_dim
        self.windows = [self.allocate(Space.WINDOW, width, WINDOW) for _ in range(layers)]
        self.entries = {layer: self.allocate(Space.FULL, width, COMPRESSED, r) for layer, r in ratios.items()}
        self.index_keys = {
            layer: self.allocate(Space.FULL, config.index_head_dim, INDEX, r) for layer, r in ratios.items()
        }
        # The compressor's raw values and gates, by position: an unfinished group needs no state of its own.
        self.groups = {
            layer: self.allocate(Space.WINDOW, 2 * width, dtype=torch.float32) for layer, r in ratios.items() if r > 1
        }
