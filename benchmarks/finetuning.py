"""Robust fine-tuning on an image folder with classes at 95:5, against ordinary fine-tuning and training from scratch.

    python benchmarks/finetuning.py CIFAR10_PARQUET_FOLDER WORK_FOLDER

Finished runs in the work folder are kept, so the script can be stopped and started again.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import cifar
import numpy as np
import onnxruntime
import torch
from PIL import Image

import ironmargin as im
from ironmargin.data import read_inputs
from ironmargin.runtime.devices import describe_hardware

CLASSES = {"deer": 4, "horse": 7}
# The validation and test folders are even, so that both classes' accuracies are measured equally well.
COUNTS = {"train": {"horse": 1900, "deer": 100}, "val": {"horse": 50, "deer": 50}, "test": {"horse": 200, "deer": 200}}
COMMON = "--image-size 64 --set data.resize=fit --eps 1/255 --set validation.every=3 --set evaluation.split=none"
RESNET = "finetune --model timm:resnet18.a1_in1k --epochs 3"
ARMS = {
    "robust-fine-tuning": f"{RESNET} --set training.lr=0.015",
    "robust-from-scratch": (
        f"{RESNET} --set model.pretrained=false --set training.lr=0.002 --set training.backbone_lr_scale=1"
    ),
    "ordinary-fine-tuning": f"{RESNET} --set training.lr=0.015 --objective standard",
    "robust-cnn-from-scratch": "--model cnn --epochs 6 --objective pgd-at --set objective.attack_steps=2",
}


def write_folder(parquet: Path, folder: Path) -> None:
    """Training and validation images come from CIFAR-10's training set, and test images from its test set."""
    sources = {"train": cifar.read(parquet, "train"), "test": cifar.read(parquet, "test")}
    for split, counts in COUNTS.items():
        x, y = sources["test" if split == "test" else "train"]
        for name, count in counts.items():
            images = x[y == CLASSES[name]]
            (folder / split / name).mkdir(parents=True, exist_ok=True)
            for index, image in enumerate(images[-count:] if split == "val" else images[:count]):
                Image.fromarray(image.permute(1, 2, 0).numpy()).save(folder / split / name / f"{index}.png")


def ironmargin(*arguments: object) -> str:
    command = [sys.executable, "-m", "ironmargin", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def compare_onnx(run: Path, folder: Path) -> dict:
    """The exported model under onnxruntime, against `im.load`'s, on every test image and an attack on each."""
    ironmargin("export", run)
    description = json.loads((run / "export" / "model.onnx.json").read_text())
    x = torch.cat([batch for _, batch in read_inputs([folder / "test"], description["preprocessing"])])
    model = im.load(run)
    threat = im.Linf(description["threat"]["eps"])
    with torch.no_grad():
        x = torch.cat([x, im.attacks.fgsm(model, x, model(x).argmax(1), threat)]).contiguous()
        expected = model(x).numpy()
    (logits,) = onnxruntime.InferenceSession(run / "export" / "model.onnx").run(["logits"], {"input": x.numpy()})
    return {
        "inputs": len(x),
        "same_predictions": int((logits.argmax(1) == expected.argmax(1)).sum()),
        "largest_difference": float(np.abs(logits - expected).max()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parquet", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "finetuning.json")
    parser.add_argument("--protocol", default="pgd40")
    options = parser.parse_args()
    folder = options.work / "animals"
    if not folder.exists():
        write_folder(options.parquet, folder)

    results = {"hardware": describe_hardware(torch.device("cpu")), "images": COUNTS, "runs": {}}
    for name, arguments in ARMS.items():
        run = options.work / name
        if not (run / "report.html").exists():
            ironmargin("train", *arguments.split(), *COMMON.split(), "--data", folder, "--resume", run)
        evaluation = json.loads(ironmargin("evaluate", run, "--protocol", options.protocol, "--json"))
        keys = ("protocol", "examples", "clean_accuracy", "balanced_robust_accuracy")
        results["runs"][name] = {"arguments": f"{arguments} {COMMON}", **{key: evaluation[key] for key in keys}}
    results["onnx"] = compare_onnx(options.work / "robust-fine-tuning", folder)
    options.out.write_text(json.dumps(results, indent=1) + "\n")
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
