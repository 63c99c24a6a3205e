"""Copies between host and device that make neither wait for the other."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: type = np.int64) -> Tensor:
    host = torch.from_numpy(np.asarray(values, dtype))
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


class Download:
    """Starts copying now; `lists` waits for these tensors, and not for what was launched after them."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = {
            name: x.to("cpu", non_blocking=True, copy=True) for name, x in tensors.items()
        }
        self.done = (
            torch.cuda.current_stream().record_event()
            if any(x.is_cuda for x in tensors.values())
            else None
        )

    def lists(self) -> dict[str, Any]:
        if self.done:
            self.done.synchronize()
        return {name: x.tolist() for name, x in self.tensors.items()}
