"""Start-up where the machine is at fault: its GPU, its limits, a download, or another rank."""

import json
import os
import socket
import struct
import subprocess
import sys

import pytest
import torch
from filelock import FileLock
from helpers.checkpoints import QUICK, variant

from minidsv4.configs.options import EngineOptions
from minidsv4.engine.startup import device
from minidsv4.errors import StartupError

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def python(code, **environment):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    return done.stdout + done.stderr


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives a function that puts a device on the bus of a machine where torch sees no GPU."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(device, "PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(device, "DRIVER_NODES", (tmp_path / "nvidiactl",))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def plug_in(vendor, kind):
        folder = tmp_path / "pci" / f"{vendor}-{kind}"
        folder.mkdir(parents=True)
        (folder / "vendor").write_text(f"{vendor}\n")
        (folder / "class").write_text(f"{kind}\n")

    return plug_in


def old_driver():
    raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).\nMore.")


@pytest.mark.parametrize(
    ("cuda", "has_driver", "visible", "words"),
    [
        (None, True, None, "built without CUDA"),
        ("13.0", False, None, "container without --gpus"),
        ("13.0", True, "", "CUDA_VISIBLE_DEVICES=''"),
        ("13.0", True, None, "too old (found version 12020)"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_named(
    machine, monkeypatch, caplog, cuda, has_driver, visible, words
):
    machine("0x10de", "0x030200")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "init", old_driver)
    if has_driver:
        device.DRIVER_NODES[0].touch()
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    assert device.choose_device(EngineOptions()).type == "cpu"
    assert "has an NVIDIA GPU" in caplog.text and words in caplog.text
    with pytest.raises(StartupError, match="sees no GPU") as caught:
        device.choose_device(EngineOptions(device="cuda"))
    assert words in str(caught.value)


def test_nothing_is_said_of_other_hardware_or_when_the_cpu_was_asked_for(machine, caplog):
    machine("0x8086", "0x030000")  # another maker's graphics
    machine("0x10de", "0x068000")  # NVIDIA's, but a bridge
    assert device.choose_device(EngineOptions()).type == "cpu"
    machine("0x10de", "0x030000")
    assert device.choose_device(EngineOptions(device="cpu")).type == "cpu"
    assert caplog.text == ""


@pytest.mark.gpu
def test_a_missing_c_compiler_is_named(tmp_path):
    code = "from minidsv4.engine.startup.device import check_gpu_works; check_gpu_works()"
    output = python(code, CC=str(tmp_path / "absent"), TRITON_CACHE_DIR=str(tmp_path))
    assert "StartupError: Triton cannot start" in output and "a C compiler" in output


@pytest.mark.parametrize("spare_gib", [1, 96], ids=["the first map", "PyTorch's second map"])
def test_a_shard_that_cannot_be_mapped_is_named(spare_gib):
    size = 64 << 30
    shard = variant() / "model-00001-of-00002.safetensors"
    shard.unlink()
    header = json.dumps({"x": dict(dtype="U8", shape=[size], data_offsets=[0, size])}).encode()
    with shard.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + size)  # sparse, so it takes no room
    output = python(f"""
import pathlib, psutil, resource, torch
from minidsv4.model.loading.sources import SafetensorsFolder
limit = psutil.Process().memory_info().vms + ({spare_gib} << 30)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
SafetensorsFolder(pathlib.Path({str(shard.parent)!r}))
""")
    assert f"StartupError: {shard} cannot be memory-mapped" in output


def test_a_restart_removes_a_killed_download_and_fetches_only_what_is_missing(tmp_path):
    def fetch(*patterns):
        code = f"from minidsv4.configs.hub import locate; locate({SMOLLM2!r}, {list(patterns)})"
        python(code, HF_HUB_CACHE=str(tmp_path))

    fetch("config.json")
    (repo,) = tmp_path.glob("models--*")
    (config,) = repo.glob("snapshots/*/config.json")
    before = config.stat()
    killed = repo / "blobs" / "aaaa.1234abcd.incomplete"
    running = repo / "blobs" / "bbbb.1234abcd.incomplete"
    killed.touch()
    running.touch()
    with FileLock(tmp_path / ".locks" / repo.name / "bbbb.lock"):
        fetch("config.json", "generation_config.json")
    assert not killed.exists() and running.exists()
    assert config.with_name("generation_config.json").exists()
    assert (config.stat().st_ino, config.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


@pytest.mark.parametrize(
    ("through", "words"),
    [
        ("file", "rank 1 did not arrive within 1 seconds"),
        ("port", "the 2 ranks did not meet within 1 seconds"),
    ],
)
def test_a_rank_that_never_arrives_ends_start_up(tmp_path, through, words):
    if through == "file":
        meeting = dict(MINIDSV4_RENDEZVOUS=f"file://{tmp_path}/meeting")
    else:
        with socket.create_server(("127.0.0.1", 0)) as free:
            meeting = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free.getsockname()[1]))
    code = f"""
import logging, os
from minidsv4.configs.options import EngineOptions
from minidsv4.engine.engine import Engine
logging.basicConfig(level="INFO")
options = dict(device="cpu", tensor_parallel_size=2, distributed_timeout_seconds=1)
try:
    Engine(EngineOptions(model={str(QUICK)!r}, **options))
finally:
    print("NCCL_GRAPH_REGISTER", os.environ["NCCL_GRAPH_REGISTER"])
"""
    users_choice = dict(NCCL_GRAPH_REGISTER="1") if through == "port" else {}
    output = python(code, RANK="0", WORLD_SIZE="2", **meeting, **users_choice)
    assert "Waiting up to 1 seconds for all 2 ranks" in output
    assert f"StartupError: {words}" in output
    assert f"NCCL_GRAPH_REGISTER {1 if users_choice else 0}" in output
