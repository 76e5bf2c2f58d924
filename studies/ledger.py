"""Runs on the small sets. Each is a line of a file, and is paid for once, whichever study asks for it."""

import argparse
import base64
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from small_sets import ALL, splits

import ironmargin as im
from ironmargin.runtime.devices import describe_hardware, resolve_device

RECORDS = Path(__file__).parent / "small-sets"


def packed(flags):
    return base64.b64encode(np.packbits(np.asarray(flags, dtype=bool)).tobytes()).decode()


def flags(scored, kind):
    """Each example's "clean" or "robust" verdict, as 0 or 100, so that a mean is an accuracy in %."""
    return 100.0 * np.unpackbits(np.frombuffer(base64.b64decode(scored[kind]), np.uint8), count=scored["examples"])


def score(scored):
    """Robust accuracy plus half of clean accuracy, for each example."""
    return flags(scored, "robust") + flags(scored, "clean") / 2


def _scored(model, examples, threat, protocol):
    result = im.evaluate(model, examples, threat, protocol=protocol)
    clean = [attack != "clean" for attack in result.broken_by]
    robust = [attack is None for attack in result.broken_by]
    return {"examples": len(clean), "protocol": protocol, "clean": packed(clean), "robust": packed(robust)}


@torch.no_grad()
def _accuracy(model, x, y):
    return round(100 * (model(x.to(next(model.parameters()).device)).argmax(1).cpu() == y).float().mean().item(), 2)


@dataclass(frozen=True)
class Cell:
    """A data set with one kind of labels. Without `work`, it only reads what is recorded."""

    data: str
    labels: str
    records: Path = RECORDS
    work: Path | None = None
    source: str | None = None

    @property
    def file(self):
        return self.records / f"{self.data}-{self.labels}.jsonl"

    def _recorded(self, settings):
        lines = map(json.loads, self.file.read_text().splitlines()) if self.file.exists() else ()
        return next((line for line in reversed(list(lines)) if line["settings"] == settings), None)

    def run(self, trial, seed=0, *, test=False):
        """The record of one run, or None if it is missing and nothing may be trained."""
        settings = ALL[self.data].settings | trial | {"seed": seed}
        record = self._recorded(settings)
        if record and (not test or "test" in record):
            return record
        if self.work is None:
            return None
        record = self._measure(settings, test, record)
        self.records.mkdir(parents=True, exist_ok=True)
        with self.file.open("a") as file:
            file.write(json.dumps(record) + "\n")
        held_out = " / ".join(f"{flags(record['held_out'], kind).mean():.1f}" for kind in ("clean", "robust"))
        print(f"{self.data} {self.labels} {trial} seed {seed}: held out {held_out}", flush=True)
        return record

    def _measure(self, settings, test, earlier):
        data, threat = splits(self.data, self.source, self.labels, settings["seed"]), im.Linf(ALL[self.data].eps)
        name = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:10]
        folder = self.work / f"{self.data}-{self.labels}" / name
        earlier = earlier if folder.exists() else None  # a model that is trained again is scored again
        config = {"evaluation.split": "none", "validation.examples": len(data["validation"][1])} | settings
        is_costly = ALL[self.data].is_costly
        own = config.pop("objective.name") if ".py:" in config["objective.name"] else None
        objective = own and str(Path(__file__).parent / own)
        run = im.train(
            config, data=data, threat=threat, objective=objective, out=folder, resume=True, progress=False, report=False
        )
        best, last = im.load(folder, device="auto"), im.load(folder, device="auto")
        last.load_state_dict(load_file(folder / "last.safetensors"))
        record = earlier or {
            "settings": settings,
            "best_epoch": max(epoch["epoch"] for epoch in run.metrics if epoch.get("best")),
            "training_seconds": round(sum(epoch["seconds"] for epoch in run.metrics), 1),
            "hardware": describe_hardware(resolve_device()),
            "precision": run.metrics[-1]["precision"],
            "training_accuracy": _accuracy(last, *data["train"]),  # on the labels as given, wrong ones too
            "held_out": _scored(best, data["validation"], threat, "pgd40" if is_costly else "fast"),
        }
        if not test:
            return record
        # `pgd40` is much cheaper than `fast`, and is enough to compare two checkpoints of one run.
        tests = {"test": (best, "fast")}
        tests |= {} if is_costly else {"test_best": (best, "pgd40"), "test_last": (last, "pgd40")}
        return record | {key: _scored(model, data["test"], threat, by) for key, (model, by) in tests.items()}


def parser(description):
    """The options that every study of the small sets has."""
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--source", help="where the data is; the digits need none")
    result.add_argument("--work", type=Path, default=Path("runs/small-sets"), help="for the run folders")
    result.add_argument("--records", type=Path, default=RECORDS, help="for the lines of results")
    return result


def table(header, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))
