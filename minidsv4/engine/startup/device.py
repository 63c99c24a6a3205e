"""Which device serves, and why a GPU that is there cannot."""

import logging
import os
from pathlib import Path

import torch

from minidsv4.configs.options import EngineOptions
from minidsv4.errors import StartupError
from minidsv4.kernels.gpu import current_gpu

log = logging.getLogger(__name__)

PCI_DEVICES = Path("/sys/bus/pci/devices")  # a container sees these too
DRIVER_NODES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # the second is WSL's
NVIDIA_VENDOR_ID = "0x10de"
DISPLAY_CLASS = "0x03"


def choose_device(options: EngineOptions) -> torch.device:
    if options.device == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    if options.device == "cuda":
        raise StartupError(f"--device cuda was asked for, but PyTorch sees no GPU: {_why_no_gpu()}")
    if _has_nvidia_gpu():
        log.warning(
            "This machine has an NVIDIA GPU, but PyTorch cannot use it: %s. Serving on the CPU, "
            "which is far slower; pass --device cpu if that is what you want.",
            _why_no_gpu(),
        )
    return torch.device("cpu")


def _has_nvidia_gpu() -> bool:
    on_bus = (
        (device / "vendor").read_text().startswith(NVIDIA_VENDOR_ID)
        and (device / "class").read_text().startswith(DISPLAY_CLASS)
        for device in PCI_DEVICES.glob("*")
    )
    return DRIVER_NODES[0].exists() or any(on_bus)


def _why_no_gpu() -> str:
    if torch.version.cuda is None:
        return f"this PyTorch ({torch.__version__}) was built without CUDA"
    if not any(node.exists() for node in DRIVER_NODES):
        return "NVIDIA's driver is not loaded, or this is a container without --gpus"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU"
    try:
        torch.cuda.init()
    except RuntimeError as error:  # it names an old driver itself
        return f"CUDA {torch.version.cuda} does not start ({_first_line(error)})"
    return "CUDA finds no device"


def check_gpu_works() -> None:
    """PyTorch may see a GPU that it has no kernels for, and Triton needs a C compiler."""
    gpu = current_gpu()  # this refuses one that is too old for the kernels
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        raise StartupError(
            f"PyTorch {torch.__version__} cannot run on {gpu.name} ({_first_line(error)}): "
            "install a build for it, or pass --device cpu"
        ) from None
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # builds Triton's launcher on first use
    except Exception as error:  # its own errors, the compiler's and the import's share no base
        raise StartupError(
            f"Triton cannot start ({_first_line(error)}): it needs a C compiler and Python's "
            "headers (gcc and python3-dev on Debian and Ubuntu), and a cache folder to write to"
        ) from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
