"""Which device to use, and what it can do."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor, nn

from ironmargin.errors import InputError
from ironmargin.formatting import counted


def resolve_device(name: str | torch.device | None = "auto") -> torch.device:
    """The named device. "auto" is what IRONMARGIN_DEVICE names, or else CUDA, a Mac's GPU or the CPU, in that order."""
    if name in (None, "auto"):
        name = os.environ.get("IRONMARGIN_DEVICE") or "auto"
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu")
    try:
        device = torch.device(name)  # type: ignore[arg-type]
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"The device {name!r} is not available here. Use auto or cpu, cuda or cuda:N on a machine with a GPU, or "
            "mps on a Mac."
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


def has_float16(device: torch.device) -> bool:
    """Whether the device has tensor cores for float16, as NVIDIA's have since the V100."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 7


def has_float64(device: torch.device) -> bool:
    """A Mac's GPU has none, and nor have many others."""
    return device.type in ("cpu", "cuda")


def memory_of(device: torch.device) -> int:
    """An accelerator's bytes in all. What is free would vary from call to call, and so would anything sized by it."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return torch.get_device_module(device).get_device_properties(device).total_memory


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on the device. Where that is safe, the host does not wait for the device to finish its work first."""
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()  # a copy from ordinary memory may block, whatever is asked
    # MPS would read the tensor after it has been freed (pytorch#139550), and the CPU before it has been written.
    return tensor.to(device, non_blocking=device.type not in ("mps", "cpu"))


def seed_globally(device: torch.device, seed: int) -> None:
    """Seed the generators that dropout draws from: the CPU's, and this device's, whichever device is current."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)


@contextmanager
def exact_float32() -> Iterator[None]:
    """Unasked, cuDNN convolves float32 in TF32, which keeps 10 of its 23 bits. Inside the block it does not."""
    cudnn = torch.backends.cudnn
    # Reading allow_tf32 fails once a program has used the newer setting, but writing it keeps the two in agreement.
    if rounds := cudnn.conv.fp32_precision == "tf32":  # type: ignore[attr-defined]
        cudnn.allow_tf32 = False
    try:
        yield
    finally:
        if rounds:
            cudnn.allow_tf32 = True


@contextmanager
def tuning_convolutions() -> Iterator[None]:
    """Let cuDNN time its algorithms for each new shape, unless the program has asked for results that repeat."""
    cudnn, before = torch.backends.cudnn, torch.backends.cudnn.benchmark
    cudnn.benchmark = before or not (cudnn.deterministic or torch.are_deterministic_algorithms_enabled())
    try:
        yield
    finally:
        cudnn.benchmark = before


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
    """Whether an allocation failed. On the CPU and on MPS, torch reports that as a plain RuntimeError."""
    says_so = isinstance(error, RuntimeError) and re.search("can't allocate memory|MPS backend out of mem", str(error))
    return bool(says_so) or isinstance(error, torch.OutOfMemoryError | MemoryError)
