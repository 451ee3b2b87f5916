"""Where a model runs, and at what precision."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from fedlens.errors import ParamsError
from fedlens.params.schema import Runtime

Module = TypeVar("Module", bound=torch.nn.Module)


@dataclass(frozen=True)
class Compute:
    device: torch.device
    dtype: torch.dtype

    def autocast(self) -> AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype)

    def place(self, module: Module) -> Module:
        # Faster on CPU and CUDA; several MPS kernels lack it.
        layout = torch.contiguous_format if self.device.type == "mps" else torch.channels_last
        return module.to(self.device, memory_format=layout)  # type: ignore[call-overload]

    def __str__(self) -> str:
        return f"{self.device.type}, {str(self.dtype).removeprefix('torch.')}"


def choose_compute(settings: Runtime) -> Compute:
    available = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    if not torch.cuda.is_available():
        available = []
    available += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    name = {"auto": available[0], "cuda": "cuda:0"}.get(settings.device, settings.device)
    if name not in available:
        raise ParamsError(
            f"runtime.device is {settings.device}, but PyTorch finds only {', '.join(available)} "
            "here. Choose one of them, or auto."
        )
    device = torch.device(name)
    if device.type == "cuda":
        # The same inputs must give the same weights.
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.benchmark = False
    if settings.precision == "float32" or (settings.precision == "auto" and device.type != "cuda"):
        return Compute(device, torch.float32)
    has_bfloat16 = device.type == "cpu" or (
        device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    )
    return Compute(device, torch.bfloat16 if has_bfloat16 else torch.float16)
