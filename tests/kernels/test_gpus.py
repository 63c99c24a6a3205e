"""What can be shown about each GPU architecture without having one."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from minidsv4.errors import StartupError
from minidsv4.kernels import gpu
from minidsv4.kernels.cuda import compiler

pytest.importorskip("triton")

COMPILE_CHECK = Path(__file__).parents[2] / "benchmarks" / "compile_check.py"
H100 = gpu.ARCHITECTURES["sm_90"]


@pytest.fixture
def on_device(monkeypatch):
    """Makes the process see a device, with a value of the switch, until the test ends."""

    def use(device, imitate=""):
        monkeypatch.setenv("MINIDSV4_IMITATE_GPU", imitate)
        monkeypatch.setattr(gpu, "_read_device", lambda: device)
        gpu.current_gpu.cache_clear()
        return gpu.current_gpu()

    import minidsv4.kernels.triton.launch  # noqa: F401  (it must first see the real device)

    yield use
    gpu.current_gpu.cache_clear()


def test_an_imitation_has_the_other_gpus_limits_and_its_own_sms(on_device):
    imitation = on_device(H100, "sm_89")
    assert (imitation.shared_bytes, imitation.num_sms) == (101_376, 132)
    assert imitation.has_fp8
    assert not (imitation.is_hopper or imitation.has_pdl or imitation.has_rowwise_scaled_mm)
    assert gpu.describe_gpu() == "H100 (imitating sm_89)"
    assert not on_device(H100, "sm_80").has_fp8
    assert on_device(H100, "sm_90") == H100
    assert gpu.describe_gpu() == "H100 (sm_90)"


@pytest.mark.parametrize(
    ("device", "value", "choices"),
    [
        ("sm_90", "sm_120", "sm_80, sm_86, sm_89"),
        ("sm_90", "a100", "sm_80, sm_86, sm_89"),
        ("sm_100", "sm_90", "sm_80, sm_86, sm_89"),
        ("sm_89", "sm_80", "sm_86"),  # too little shared memory
        ("sm_80", "sm_89", "no other GPU"),
    ],
)
def test_what_cannot_be_imitated_is_refused(on_device, device, value, choices):
    with pytest.raises(StartupError, match=f"GPU is '{value}'.* can imitate {choices}$"):
        on_device(gpu.ARCHITECTURES[device], value)


def test_a_gpu_before_ampere_is_refused(on_device):
    with pytest.raises(StartupError, match=r"T4 is sm_75.*need sm_80"):
        on_device(replace(H100, name="T4", capability=75))


def test_a_kernel_too_large_for_the_imitated_gpu_is_refused(on_device):
    from minidsv4.kernels.triton.launch import check_shared_memory

    on_device(H100, "sm_89")
    check_shared_memory(metadata=dict(name="gemm_kernel", shared=101_376))
    with pytest.raises(StartupError, match=r"gemm_kernel needs 147,456 .* has 101,376"):
        check_shared_memory(metadata=dict(name="gemm_kernel", shared=147_456))


def run_compile_check(arguments, cache_dir):
    """The most shared memory that a kernel of the sample needs, by architecture."""
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache_dir)}
    env.pop("TRITON_OVERRIDE_ARCH", None)  # set if these tests run under an imitation
    command = [sys.executable, COMPILE_CHECK, "--sample", *arguments.split()]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    summaries = re.findall(r"^(sm_\d+): .* at most ([\d,]+) ", result.stdout, re.MULTILINE)
    return {architecture: int(size.replace(",", "")) for architecture, size in summaries}


def test_the_largest_tiles_fit_each_architecture(tmp_path):
    limits = dict(sm_80=166_912, sm_86=101_376, sm_90=232_448, sm_100=232_448, sm_120=101_376)
    needs = run_compile_check(f"--architectures {' '.join(limits)}", tmp_path)
    for architecture, limit in limits.items():
        assert limit / 2 < needs[architecture] <= limit


def test_an_imitation_assembles_the_other_gpus_instructions_for_hopper(tmp_path):
    needs = run_compile_check("--architectures sm_89 --imitated-on sm_90 --assemble", tmp_path)
    assert needs["sm_89"] <= 101_376
    ptx = "".join(path.read_text() for path in tmp_path.glob("*/gemm_kernel.ptx"))
    assert set(re.findall(r"\.target (\w+)", ptx)) == {"sm_90a"}
    assert re.search(r"mma\.sync\S*e4m3", ptx)
    assert "wgmma" not in ptx and "griddepcontrol" not in ptx


def test_a_cuda_kernel_is_built_anew_for_other_constants_options_or_compiler(monkeypatch, tmp_path):
    bindings = mock.Mock()
    bindings.nvrtc.nvrtcVersion.return_value = (0, 12, 8)
    compile_source = mock.Mock(return_value=compiler.CompiledKernel(b"code", 128, 1024))
    monkeypatch.setitem(sys.modules, "cuda.bindings", bindings)
    monkeypatch.setattr(compiler, "_compile", compile_source)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def builds_so_far(block_m=8):
        assert compiler.build("moe_gemm", {"BLOCK_M": block_m}) == compile_source.return_value
        return compile_source.call_count

    assert [builds_so_far(), builds_so_far(), builds_so_far(block_m=16)] == [1, 1, 2]
    monkeypatch.setattr(compiler, "OPTIONS", [*compiler.OPTIONS, b"--fmad=false"])
    assert [builds_so_far(), builds_so_far()] == [3, 3]
    bindings.nvrtc.nvrtcVersion.return_value = (0, 13, 0)
    assert [builds_so_far(), builds_so_far()] == [4, 4]
