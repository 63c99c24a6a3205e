"""Which compressed entries each row attends to, and the attention that waits for that choice."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from torch import Tensor

from minidsv4.attention.base import AttentionBackend
from minidsv4.batch import Batch
from minidsv4.configs.deepseek_v41 import DeepseekV41Config
from minidsv4.kernels.ops.attention import AttentionSplits, SparseKV
from minidsv4.kernels.ops.indexer import Candidates, empty_candidates, select_topk
from minidsv4.kernels.ops.kv_cache import rope_and_quantize
from minidsv4.kernels.ops.linear import linear, linear_float32
from minidsv4.kernels.ops.quantization import QuantizedTensor
from minidsv4.kernels.side_stream import SideStream
from minidsv4.mem_cache.pools import DeepseekKVPool
from minidsv4.mem_cache.translator import Space
from minidsv4.model.layers.compressor import COMPRESSOR_STREAM

INDEXER_STREAM = SideStream()  # selection runs alongside the queries' projection


@dataclass(frozen=True)
class Selection:
    """What the latest index source chose for each row. Later layers reuse it."""

    kv: SparseKV | None = None  # the reference's `topk_indices`, as slots
    candidates: Candidates | None = None
    all_slots: Tensor | None = None  # of every visible entry, for V4's layers without an indexer


class Selector(ABC):
    @abstractmethod
    def __call__(
        self, x: Tensor, q_latent: Tensor, earlier: Selection, batch: Batch, pool: DeepseekKVPool
    ) -> Selection:
        """Only `sparse_attention` and later layers may read the result."""


@dataclass(eq=False)
class Indexer(Selector):
    config: DeepseekV41Config
    layer_id: int
    inv_freq: Tensor
    wq_b: QuantizedTensor
    weights_proj: Tensor

    def __call__(
        self, x: Tensor, q_latent: Tensor, earlier: Selection, batch: Batch, pool: DeepseekKVPool
    ) -> Selection:
        q = linear(q_latent, self.wq_b).unflatten(1, (self.config.index_n_heads, -1))
        with INDEXER_STREAM.fork(x, q):
            return self._select(x, q, earlier, batch, pool)

    def _select(
        self, x: Tensor, q: Tensor, earlier: Selection, batch: Batch, pool: DeepseekKVPool
    ) -> Selection:
        config = self.config
        ratio = config.compress_ratio(self.layer_id)
        source = config.kv_source(self.layer_id)
        keys = pool.index_keys[source]
        num_visible = batch.groups[ratio].num_visible

        rounded_q = rope_and_quantize(q, batch.positions, self.inv_freq, like=keys)
        # The definition also has a constant factor here, which cannot change the order.
        head_weights = linear_float32(x, self.weights_proj)
        new_candidates = None
        if self.layer_id == config.candidate_source_layer_id:
            new_candidates = empty_candidates(
                num_visible, config.candidate_topk_blocks, config.candidate_block_size
            )

        COMPRESSOR_STREAM.join()  # a row may select the entry that it completes
        topk_indices = select_topk(
            rounded_q,
            head_weights,
            keys,
            pool.translator.page_table(Space.FULL, batch.request_indices, ratio),
            num_visible,
            max_visible=batch.shape.max_seq_len // ratio,
            topk=config.index_topk,
            candidates=earlier.candidates,
            new_candidates=new_candidates,
        )
        slots = pool.translator.entry_read_slots(batch.request_indices, topk_indices, ratio)
        selected = SparseKV(pool.compressed_kv[source], slots, num_visible)
        return replace(earlier, kv=selected, candidates=new_candidates or earlier.candidates)


def sparse_attention(
    backend: AttentionBackend,
    q: Tensor,
    window: SparseKV,
    selected: SparseKV | None,
    attn_sink: Tensor,
) -> AttentionSplits:
    """The backend's attention, once the layer's selection and compressed entries are ready."""
    INDEXER_STREAM.join()
    COMPRESSOR_STREAM.join()
    return backend.sparse_mla(q, window, selected, attn_sink)
