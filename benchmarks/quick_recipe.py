"""Train `cifar10-quick`, and attack it with `fast` and `autoattack`.

    python -m benchmarks.quick_recipe CIFAR10_FOLDER RUN [--epochs N] [--out FILE.json]

The same command resumes, and under torchrun it shares out the work. The run may share the machine, so `--out` also
times its step on all cores, which wants an idle one.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch

import ironmargin as im
from benchmarks import step_contenders
from benchmarks.interleaved import describe_machine, race
from benchmarks.scoring import describe, scored
from ironmargin.config.settings import flattened, read_config
from ironmargin.runs.directory import RunDirectory
from ironmargin.runs.files import write_json
from ironmargin.runtime.world import World

PROTOCOLS = ("fast", "autoattack")
CPU = torch.device("cpu")


def time_on_all_cores(settings: dict[str, Any], steps: int) -> dict[str, Any]:
    contender = partial(step_contenders.ours, flattened(settings), CPU, steps)
    row = race({"ours": contender}, CPU, rounds=9, steps=15)["ours"]
    return {**describe_machine(CPU), "steps": steps, "training_minutes": steps * row["median_seconds"] / 60, **row}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--epochs", type=int, help="in place of the recipe's")
    parser.add_argument("--protocols", nargs="+", choices=PROTOCOLS, default=PROTOCOLS)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    settings = read_config("cifar10-quick", {"evaluation.split": "none"})
    settings["training"]["epochs"] = options.epochs or settings["training"]["epochs"]
    with World.join("cpu") as world:
        if options.out and world.size > 1:
            parser.error("--out times one process on all cores. Repeat the command with it, and without torchrun.")
        run = im.train(settings, data=options.data, out=options.run, resume=True)
        scores = [scored(lambda: run.model, options.data, run.path, protocol, world) for protocol in options.protocols]
    if not world.is_writer:
        return
    print(*map(describe, scores), sep="\n")
    if options.out:
        as_run = {
            "hardware": RunDirectory.open(run.path).read_manifest().hardware,
            "epoch_seconds": [round(epoch["seconds"], 1) for epoch in run.metrics],
        }
        timed = time_on_all_cores(settings, run.metrics[-1]["step"])
        print(f"{timed['training_minutes']:.0f} minutes of training on {timed['hardware']}")
        write_json(options.out, {"scores": scores, "as_run": as_run, "on_all_cores": timed})


if __name__ == "__main__":
    main()
