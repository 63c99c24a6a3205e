"""The command line: released spellings, vLLM's, its recipes, and sampling defaults."""

import json
import logging
import shlex
from pathlib import Path

import pytest
from helpers.checkpoints import CHECKPOINT, V4, tiny_gpt_oss, variant
from serving import SMOLLM

from minidsv4 import LLM, SamplingParams, StartupError, cli
from minidsv4.configs import hub
from minidsv4.configs.files import checked_config
from minidsv4.configs.generation import read_sampling_defaults
from minidsv4.configs.options import EngineOptions
from minidsv4.server.options import ServerOptions
from minidsv4.text.chat_template import ChatTemplate
from minidsv4.text.tokenizer import Tokenizer


def parse(line):
    """The options that differ from their defaults."""
    settings = cli.read_settings(cli.parse_arguments(["serve", *shlex.split(line)]))
    engine, server = cli.validate(settings, EngineOptions), cli.validate(settings, ServerOptions)
    return engine.model_dump(exclude_defaults=True) | server.model_dump(exclude_defaults=True)


@pytest.mark.parametrize(
    ("line", "options"),
    [
        # As released.
        ("--served-model-name x org/m", dict(model="org/m", served_model_name=["x"])),
        ("--served-model-name org/x", dict(served_model_name=["org/x"])),
        ("--ser x . --ser y", dict(model=".", served_model_name=["y"])),
        ("--ser x --ap k ~", dict(model="~", served_model_name=["x"], api_key=["k"])),
        ("--ser x -- --a_b", dict(model="--a_b", served_model_name=["x"])),
        ("--tok t --spec=off --st 9", dict(tokenizer="t", speculative="off", step_timeout=9)),
        ("--dist gloo --no-ena", dict(distributed_backend="gloo", enable_prefix_caching=False)),
        ("--g .5 --at torch", dict(gpu_memory_utilization=0.5, attention_backend="torch")),
        # As in vLLM.
        ("--model org/m -tp 2", dict(model="org/m", tensor_parallel_size=2)),
        ("-tp=2 --max_num_seqs 3", dict(tensor_parallel_size=2, max_num_seqs=3)),
        ("--served-model-name a b/c --model m", dict(model="m", served_model_name=["a", "b/c"])),
        ("--max-model-len 32k", dict(max_model_len=32000)),
        (
            "--max-model-len 32K --kv-cache-tokens 1M",
            dict(max_model_len=32768, kv_cache_tokens=2**20),
        ),
        ("--max-num-batched-tokens 32.3k", dict(max_num_batched_tokens=32300)),
        ("--max-model-len -1 --attention-backend FLASH_ATTN -ep -dp 1 -cc.mode=3", {}),
        ("""--allowed-origins '["a", "b"]'""", dict(allowed_origins=["a", "b"])),
        ("--allowed-origins *", dict(allowed_origins=["*"])),
        ("--disable-uvicorn-access-log", dict(access_log=False)),
        (
            "--speculative-config.method dspark --speculative_config.num_speculative_tokens=3",
            dict(speculative="dspark", num_speculative_tokens=3),
        ),
    ],
)
def test_a_command_line_means(line, options):
    assert parse(line) == options


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a --model b", "different models"),
        ("--max-model-len 1.5K5", "--max-model-len"),
        ("--dtype half", "--dtype: .*bfloat16"),
        ("--allowed-origins [oops", "--allowed-origins"),
        ("--speculative-config dspark", "--speculative-config must be a JSON object"),
        ("--config /nowhere.yaml", "cannot read /nowhere.yaml"),
    ],
)
def test_a_bad_value_names_its_flag(line, cause):
    with pytest.raises(StartupError, match=cause):
        parse(line)


def test_the_command_line_wins_over_the_file_and_that_over_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIDSV4_API_KEY", "from environment")
    path = tmp_path / "flags.yaml"
    path.write_text(
        "model: org/file\nport: 1\napi-key: 0123\nspeculative: off\nmax_model_len: 1K\n"
        "served-model-name: [a, b]\nenforce-eager: true\nno-enable-prefix-caching: true\n"
        "engram-config: {cpu_offload: true}\nrevision: null\n"
    )
    assert parse(f"org/line --config {path} --port 2 --no-enforce-eager") == dict(
        model="org/line",
        port=2,
        api_key=["0123"],
        speculative="off",
        max_model_len=1024,
        served_model_name=["a", "b"],
        enable_prefix_caching=False,
        engram_memory="host",
    )


# The flags of the launch lines in vllm-project/recipes.
V4_FLAGS = (
    "--trust-remote-code --kv-cache-dtype fp8 --block-size 256 --tokenizer-mode deepseek_v4 "
    "--tool-call-parser deepseek_v4 --enable-auto-tool-choice --reasoning-parser deepseek_v4"
)
V41_FLAGS = (
    "--tokenizer-mode deepseek_v41 --tool-call-parser deepseek_v41 --enable-auto-tool-choice "
    "--reasoning-parser deepseek_v41 --mm-encoder-tp-mode data"
)
GPT_OSS_HOPPER = (
    "async-scheduling: true\nno-enable-prefix-caching: true\nmax-cudagraph-capture-size: 2048\n"
    "max-num-batched-tokens: 8192\nstream-interval: 20\n"
)
GPT_OSS_BLACKWELL = (
    """kv-cache-dtype: fp8\ncompilation-config: '{"pass_config":{"eliminate_noops":true}}'\n"""
    + GPT_OSS_HOPPER
)
RECIPES = {
    "v4 on Blackwell": f"""{V4_FLAGS} --tensor-parallel-size 8 --enable-expert-parallel
        --attention_config.use_fp4_indexer_cache=True --moe-backend deep_gemm_mega_moe
        --no-enable-flashinfer-autotune""",
    "v4 on MI355X": f"""{V4_FLAGS} --host localhost --port 8001 --dtype auto
        --tensor-parallel-size 4 --max-num-seqs 512 --max-num-batched-tokens 8192
        --distributed-executor-backend mp --gpu-memory-utilization 0.9
        --compilation-config '{{"mode": 3, "cudagraph_mode": "FULL_DECODE_ONLY"}}'""",
    "v4 on one GPU": f"""{V4_FLAGS} --tensor-parallel-size 1 --pipeline-parallel-size 1
        --attention_config.use_fp4_indexer_cache True --max-cudagraph-capture-size 128
        --speculative-config '{{"method":"mtp","num_speculative_tokens":3}}'""",
    "v4 data parallel": f"{V4_FLAGS} --data-parallel-size 4 --enable-expert-parallel",
    "v4 prefill": f"""{V4_FLAGS} --max-model-len auto --enforce-eager --disable-uvicorn-access-log
        --no-disable-hybrid-kv-cache-manager
        --kv-transfer-config '{{"kv_connector":"NixlConnector","kv_role":"kv_both"}}'""",
    "v41 on H100": f"""{V41_FLAGS} --tensor-parallel-size 8 --engram-config '{{"cpu_offload":true}}'
        --max-num-batched-tokens 4096 --gpu-memory-utilization 0.92 --speculative-config
        '{{"method":"dspark","num_speculative_tokens":5,"enable_adaptive_verification":true}}'""",
    "v41 on Blackwell": f"""{V41_FLAGS} --tensor-parallel-size 2 --kv-cache-dtype fp8
        --attention-config '{{"backend":"FLASHINFER_MLA_SPARSE_DSV41"}}' --max-num-seqs 128
        --language-model-only""",
    "v41 on MI355X": f"{V41_FLAGS} --moe-backend aiter --no-swa-bounded-replay",
    "gpt-oss quick start": "--tensor-parallel-size 2 --async-scheduling",
    "gpt-oss evaluation": """--tensor_parallel_size 8 --max-model-len 131072 --max-num-seqs 128
        --max-num-batched-tokens 10240 --gpu-memory-utilization 0.85 --no-enable-prefix-caching""",
    "gpt-oss on Hopper": "--config hopper.yaml",
    "gpt-oss on Blackwell": "--config blackwell.yaml",
    "gpt-oss with tools": "--tool-server demo",
}
UNMET = {
    "v4 on one GPU": "--speculative-config",
    "v4 data parallel": "--data-parallel-size",
    "v4 prefill": "--kv-transfer-config",
    "gpt-oss on Blackwell": "--kv-cache-dtype",
    "gpt-oss with tools": "--tool-server",
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_starts_or_names_the_flag_that_cannot_be_met(
    recipe, tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)
    Path("hopper.yaml").write_text(GPT_OSS_HOPPER)
    Path("blackwell.yaml").write_text(GPT_OSS_BLACKWELL)
    family = recipe.split()[0]
    model = tiny_gpt_oss() if family == "gpt-oss" else {"v4": V4, "v41": CHECKPOINT}[family]
    line = f"{model} {RECIPES[recipe]}"
    if recipe in UNMET:
        with pytest.raises(StartupError, match=f"^{UNMET[recipe]}[ fp8]* cannot be met[^;]*$"):
            parse(line)
        return
    with caplog.at_level(logging.INFO, "minidsv4.cli"):
        options = parse(line)
    assert caplog.text.count("not needed here") == (recipe != "gpt-oss evaluation")
    # Only the sizes are cut down, to suit a tiny model in one process.
    options = {name: options[name] for name in options.keys() & EngineOptions.model_fields.keys()}
    options |= dict(tensor_parallel_size=1, max_model_len=256, max_num_seqs=2, device="cpu")
    llm = LLM(**options, kv_cache_tokens=4096)
    (completion,) = llm.generate([5, 6, 7], SamplingParams(max_tokens=2, ignore_eos=True))
    assert len(completion.token_ids) == 2


def test_revision_and_download_dir_reach_every_file(tmp_path):
    options = EngineOptions(model=SMOLLM, revision="main", download_dir=tmp_path).pinned()
    (snapshot,) = tmp_path.glob("models--*/snapshots/*")
    assert options.revision == options.tokenizer_revision == snapshot.name
    assert options.locate(SMOLLM, hub.CONFIG_FILES) == Tokenizer(options).folder == snapshot
    with pytest.raises(StartupError, match="at revision no-such-branch"):
        LLM(SMOLLM, revision="no-such-branch", download_dir=tmp_path)


def test_a_given_chat_template_wins_over_the_checkpoints(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("the checkpoint's")
    source = "{{ messages[0].content }}!"
    (tmp_path / "mine.jinja").write_text(source)
    for given in (source, tmp_path / "mine.jinja"):
        options = EngineOptions(model=str(tmp_path), chat_template=given)
        assert ChatTemplate(Tokenizer(options)).source == source
    with pytest.raises(StartupError, match=r"--chat-template: .*missing\.jinja"):
        Tokenizer(EngineOptions(model=str(tmp_path), chat_template="missing.jinja"))
    with pytest.raises(StartupError, match="--chat-template cannot be met"):
        checked_config(EngineOptions(chat_template=source))


def defaults_of(content, source="auto", overrides=None, **config_changes):
    folder = variant(**config_changes)
    path = folder / "generation_config.json"
    path.unlink(missing_ok=True)
    path.write_text(json.dumps(content))
    options = EngineOptions(model=str(folder))
    source = source.format(folder=folder)
    return read_sampling_defaults(options, checked_config(options), source, overrides or {})


def test_sampling_defaults_come_from_the_generation_config():
    content = dict(temperature=0.6, top_p=0.9, top_k=None, do_sample=True, max_new_tokens=5)
    assert defaults_of(content) == dict(temperature=0.6, top_p=0.9)
    assert defaults_of(content, "vllm") == dict(temperature=1)
    assert defaults_of(content, default_temperature=0.5) == dict(temperature=0.5, top_p=0.9)
    assert defaults_of(content, "{folder}", {"top_p": "0.5"}) == dict(temperature=0.6, top_p=0.5)
    with pytest.raises(StartupError, match=r"generation_config\.json: top_p: "):
        defaults_of(dict(top_p=7))
    assert defaults_of(dict(top_p=7), "vllm") == dict(temperature=1)
    with pytest.raises(StartupError, match="max_new_tokens is none of"):
        defaults_of({}, overrides={"max_new_tokens": 5})
