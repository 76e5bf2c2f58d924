"""Our CROWN against auto_LiRPA's on two published checkpoints, each at its best batch size.

    python -m benchmarks.crown ASSETS AUTO_LIRPA [--out benchmarks/results/crown.json]

AUTO_LIRPA is a clone of github.com/Verified-Intelligence/auto_LiRPA, which needs `pip install appdirs graphviz`. Both
work in float32 on the same images. `certify` is the whole call: CROWN, an attack, and each proof again in float64.
"""

import argparse
import json
import multiprocessing
import runpy
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import ironmargin as im
from benchmarks.interleaved import describe_machine, peak_megabytes, seconds_for
from ironmargin.bounds.crown import relax
from ironmargin.bounds.intervals import margin_rows
from ironmargin.bounds.region import Region
from ironmargin.bounds.tracing import trace
from ironmargin.data import DataConfig, load_data
from ironmargin.models import read_weights
from ironmargin.runtime.devices import keep_freed_memory

CPU = torch.device("cpu")
# The architecture, the data, the radius, the images, and the batch sizes to try.
CASES = {
    "mnist_certified": ("mnist_small", "mnist-test", 0.1, 100, (1, 4, 20, 100)),
    "resnet2b": ("resnet2b", "cifar10", 2 / 255, 100, (1, 4, 20, 100)),
}
Bound = Callable[[Tensor, Tensor], Tensor]


def ours(model: nn.Module, x: Tensor, eps: float) -> Bound:
    network = trace(model, x[:2])[0].to(torch.float32)
    return lambda x, y: relax(network, Region.around(x, im.Linf(eps))).bounds(margin_rows(y, 10, x.dtype)).amin(1)


def certify(model: nn.Module, x: Tensor, eps: float) -> Bound:
    return lambda x, y: im.certify(model, (x, y), im.Linf(eps), method="crown", progress=False).margins


def auto_lirpa(model: nn.Module, x: Tensor, eps: float) -> Bound:
    from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm

    mean, std = getattr(model, "mean", 0), getattr(model, "std", 1)
    if hasattr(model, "mean"):  # it fails on normalisation inside a model
        model = nn.Sequential(
            model.conv1, nn.ReLU(), model.layer1, nn.Flatten(), model.linear1, nn.ReLU(), model.linear2
        )
    bounded = BoundedModule(model, x[:1])

    def bound(x: Tensor, y: Tensor) -> Tensor:
        centre, lower, upper = ((point.clamp(0, 1) - mean) / std for point in (x, x - eps, x + eps))
        inputs = BoundedTensor(centre, PerturbationLpNorm(x_L=lower, x_U=upper))
        rows = margin_rows(y, 10, x.dtype)
        return bounded.compute_bounds(x=(inputs,), C=rows, method="CROWN", bound_upper=False)[0].amin(1)

    return bound


@torch.no_grad()
def measure(contender: Callable[..., Bound], name: str, assets: Path, library: Path, x: Tensor, y: Tensor) -> Any:
    """In a process of its own, so that the peak memory is its own. That peak is over every batch size that it tries."""
    sys.path.insert(0, str(library))
    warnings.simplefilter("ignore")
    keep_freed_memory()
    architecture, _, eps, _, sizes = CASES[name]
    model = runpy.run_path(str(assets / "models/architectures.py"))[architecture]().eval()
    model.load_state_dict(read_weights(assets / f"models/{name}.pth"))
    bound, seconds, found = contender(model, x, eps), {}, []
    bound(x[:1], y[:1])
    for size in [len(x)] if contender is certify else sizes:
        batches = list(zip(x.split(size), y.split(size), strict=True))
        found.clear()
        seconds[size] = seconds_for(lambda batches=batches: found.extend(bound(*batch) for batch in batches), CPU)
        if seconds[size] > 1.5 * min(seconds.values()):  # larger batches would only be slower still
            break
    milliseconds = {size: round(1e3 * each / len(x), 2) for size, each in seconds.items()}
    return {"milliseconds_an_image": milliseconds, "peak_megabytes": peak_megabytes(CPU)}, torch.cat(found).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("assets", type=Path)
    parser.add_argument("auto_lirpa", type=Path)
    parser.add_argument("--examples", type=int, help="at most this many images")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()

    results: dict[str, Any] = describe_machine(CPU)
    for name, (_, source, _, count, _) in CASES.items():
        split = load_data(DataConfig(source=str(options.assets / "data" / source)), for_training=False).test
        rows = torch.arange(count)[: options.examples]
        figures, bounds = {}, {}
        for contender in (auto_lirpa, ours, certify):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                arguments = name, options.assets, options.auto_lirpa, split.inputs(rows), split.labels[rows]
                figures[contender.__name__], bounds[contender] = process.submit(measure, contender, *arguments).result()
        best = {key: min(value["milliseconds_an_image"].values()) for key, value in figures.items()}
        results[name] = figures | {
            "examples": len(rows),
            "speedup": round(best["auto_lirpa"] / best["ours"], 2),
            "speedup_of_certify": round(best["auto_lirpa"] / best["certify"], 2),
            "least_gain_in_a_bound": min(a - b for a, b in zip(bounds[ours], bounds[auto_lirpa], strict=True)),
        }
    print(text := json.dumps(results, indent=2))
    if options.out:
        options.out.write_text(text + "\n")


if __name__ == "__main__":
    main()
