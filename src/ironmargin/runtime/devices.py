"""Which device to use, and what it can do."""

import platform
import re
from functools import cache
from itertools import chain
from pathlib import Path

import torch
from torch import nn

from ironmargin.errors import InputError
from ironmargin.formatting import counted


def resolve_device(name: str | torch.device | None = "auto") -> torch.device:
    """The named device; "auto" is CUDA when present, and otherwise the CPU."""
    if name in (None, "auto"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)  # type: ignore[arg-type]
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"The device {name!r} is not available here. Use auto or cpu, or cuda or cuda:N on a machine with a GPU."
        ) from error
    return device


def device_of(model: object) -> torch.device:
    """Where the model's weights are; the CPU if it has none."""
    tensors = chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else ()
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Whether the device has bfloat16 instructions. Emulated, it is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def describe_hardware(device: torch.device) -> str:
    """The device's name, to put beside a figure."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*:\s*(.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    threads = torch.get_num_threads()
    return (
        f"{named[1] if named else platform.processor() or platform.machine()}, {counted(threads, 'thread')}, "
        f"{'with' if has_bfloat16(device) else 'no'} hardware bfloat16"
    )


def keep_freed_memory() -> None:
    """Stop glibc from handing each pass's activations back to the system, only to fault them in again.

    Once it has seen one large block freed, it keeps up to twice that much.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. On the CPU, torch reports that as a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    )
