"""The whole engine at the release's widths, where each GPU's fastest kernels run."""

import json
import random
from unittest import mock

import pytest
import torch

from minidsv4 import LLM, SamplingParams
from minidsv4.bench.geometry import FLASH
from minidsv4.configs.deepseek_v41 import DeepseekV41Config
from minidsv4.kernels.cuda.runtime import load_kernel

FEW_LAYERS = FLASH | dict(
    num_hidden_layers=4,
    compress_ratios=[0, 2, 1, 1],
    kv_source_layer_ids=[1, 2],
    index_source_layer_ids=[1, 2, 3],
    candidate_source_layer_id=2,
    engram_layer_ids=[1],
    engram_num_embeddings=[2403994],
    num_nextn_predict_layers=1,
    dspark_target_layer_ids=[1, 2, 3],
)


def test_what_the_gpu_kernels_cannot_run_is_named():
    assert DeepseekV41Config(**FLASH).gpu_unsupported_reason() is None
    assert "hc_mult" in DeepseekV41Config(**FLASH | dict(hc_mult=3)).gpu_unsupported_reason()


@pytest.mark.gpu
def test_nothing_compiles_after_start_up_and_graphs_equal_eager_steps(tmp_path):
    import triton

    (tmp_path / "config.json").write_text(json.dumps(FEW_LAYERS))
    options = dict(
        kv_cache_tokens=32768,
        max_num_seqs=24,
        max_num_batched_tokens=2048,
        enable_prefix_caching=False,
    )
    llm = LLM(tmp_path, load_format="dummy", num_speculative_tokens=5, **options)
    rng = random.Random(0)
    compiled = []
    params = SamplingParams(max_tokens=6, temperature=0, logprobs=1)
    built = load_kernel.cache_info().misses

    def generate(*lengths):
        return llm.generate(
            [rng.choices(range(FLASH["vocab_size"]), k=length) for length in lengths], params
        )

    def note_compilation(*, metadata, **_):
        compiled.append(metadata["name"])

    with mock.patch.object(triton.knobs.compilation, "listener", note_compilation):
        for lengths in [
            [1],
            [7, 30],
            [129],
            [333] * 3,
            [5000],
            [45] * 17,
            rng.choices(range(1, 700), k=24),
        ]:
            logprobs = [x.logprob for answer in generate(*lengths) for x in answer.logprobs]
            assert torch.tensor(logprobs).isfinite().all()
    assert compiled == [] and load_kernel.cache_info().misses == built

    # Under PDL kernels start early, so a missing wait would show here.
    # These steps need no padding: 6, 24 and 96 rows.
    for batch in (1, 4, 16):
        rng.seed(batch)
        graphed = generate(*[32] * batch)
        rng.seed(batch)
        with mock.patch.object(llm.engine.runner, "use_graphs", False):
            assert generate(*[32] * batch) == graphed
