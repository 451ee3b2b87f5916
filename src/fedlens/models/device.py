"""Where a model runs, and at what precision."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch

from fedlens.errors import ParamsError
from fedlens.params.schema import Runtime
from fedlens.progress import log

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


def usable_gpus() -> list[str]:
    """List the CUDA devices that this build of PyTorch has kernels for."""
    if not torch.cuda.is_available():
        return []
    built = re.findall(r"sm_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    oldest, usable = min(((int(a), int(b)) for a, b in built), default=(0, 0)), []
    for number in range(torch.cuda.device_count()):
        if torch.cuda.get_device_capability(number) >= oldest:
            usable.append(f"cuda:{number}")
        else:
            _warn_of_old_gpu(torch.cuda.get_device_name(number))
    return usable


@cache
def _warn_of_old_gpu(name: str) -> None:
    log.warning(
        f"This PyTorch has no kernels for a GPU as old as the {name}, so it is not used. Its build "
        "for an earlier CUDA, from pytorch.org, may have them."
    )


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the CPU's random numbers and this device's. The user's own go on as they were."""
    kind = device.type if device else "cpu"
    numbers = [device.index or 0] if device and kind != "cpu" else []
    with torch.random.fork_rng(numbers, device_type=kind):
        torch.default_generator.manual_seed(seed)
        for number in numbers:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(kind).set_rng_state(state, number)
        yield


def choose_compute(settings: Runtime) -> Compute:
    available = usable_gpus() if settings.device.startswith(("auto", "cuda")) else []
    first_gpu = next(iter(available), "cuda")
    available += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    name = {"auto": available[0], "cuda": first_gpu}.get(settings.device, settings.device)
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
        # Or float32 would have a third of its digits, and differ from the CPU and the exports.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    if settings.precision == "float32" or (settings.precision == "auto" and device.type != "cuda"):
        return Compute(device, torch.float32)
    has_bfloat16 = device.type == "cpu" or (
        device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    )
    return Compute(device, torch.bfloat16 if has_bfloat16 else torch.float16)
