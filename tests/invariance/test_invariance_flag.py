"""How the mode is asked for, refused, and entered."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from helpers.checkpoints import IDS, QUICK, variant
from helpers.probes import watch

from minidsv4 import LLM, SamplingParams, StartupError, cli
from minidsv4.attention.torch_backend import TorchBackend
from minidsv4.cli.flags import validate
from minidsv4.configs.options import EngineOptions
from minidsv4.engine import engine
from minidsv4.kernels.invariance import is_batch_invariant
from minidsv4.model.layers.vocab import Embedding, LMHead


def options_of_serve(*arguments):
    settings = cli.read_settings(cli.parse_arguments(["serve", *arguments]))
    return validate(settings, EngineOptions)


@pytest.mark.parametrize(
    ("arguments", "variable", "is_on"),
    [
        (["--batch-invariant"], "0", True),
        ([], "0", False),
        ([], "1", True),
        ([], "", False),
        (["--no-batch-invariant"], "1", False),
    ],
)
def test_the_flag_wins_over_vllms_variable(arguments, variable, is_on, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", variable)
    assert options_of_serve(*arguments).batch_invariant is is_on


def test_a_config_file_can_ask_for_it(tmp_path):
    path = tmp_path / "flags.yaml"
    path.write_text("batch-invariant: true")
    assert options_of_serve("--config", str(path)).batch_invariant


def test_the_library_also_honours_vllms_variable(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(StartupError, match="--batch-invariant cannot be met"):
        LLM(QUICK, device="cpu")


@pytest.mark.parametrize("backend", ["auto", "torch", "flashattention", "flashinfer", "trtllm_mha"])
def test_other_backends_are_refused_before_the_weights(backend):
    if backend in ("flashinfer", "trtllm_mha"):
        pytest.importorskip("flashinfer")
    folder = variant(QUICK)
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    with pytest.raises(StartupError, match=r"--batch-invariant cannot be met: .* step's size"):
        LLM(folder, device="cpu", attention_backend=backend, batch_invariant=True)


def test_every_way_into_the_model_is_in_the_mode():
    modes = []

    def note_mode(*_):
        modes.append(is_batch_invariant())

    def assert_in_mode():
        assert modes and all(modes) and not is_batch_invariant()
        modes.clear()

    with (
        mock.patch.object(TorchBackend, "supports_batch_invariance", True),
        watch(Embedding, "__call__", note_mode),
        watch(LMHead, "__call__", note_mode),
        watch(engine, "replace_weights", note_mode),
    ):
        limits = dict(kv_cache_tokens=256, max_num_seqs=1, max_num_batched_tokens=2)
        llm = LLM(QUICK, device="cpu", batch_invariant=True, target_step_ms=50, **limits)
        assert_in_mode()  # of the steps that start-up times

        traced = SamplingParams(max_tokens=3, return_logits=True)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(llm.generate, IDS[:2], traced).result()
        assert_in_mode()

        llm.load_weights(QUICK)
        assert_in_mode()
