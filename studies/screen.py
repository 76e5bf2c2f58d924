"""Short runs of many losses, scored on held-out images: python studies/screen.py cifar10 runs/screen [LABEL ...]"""

import argparse
from functools import partial

from candidates.near_rivals import NearRivals
from candidates.own_radius import OwnRadius
from candidates.published import Distillation, NuAT, SelfDistillation
from candidates.squares import HingedSquare, brier, squared_hinge

import ironmargin as im

SETTINGS = {
    "model": "cnn",
    "training": {"epochs": 4, "batch_size": 256, "optimizer": "muon", "lr": 0.2, "weight_decay": 5e-4},
    "training.augment": ["flip"],
    "training.radius_ramp": 0.4,
    "validation": {"examples": 5000, "every": 4},
    "evaluation": {"split": "validation", "radii": "none"},
}


def one_step(kind, **options):
    return kind(im.Linf(8 / 255), attack_steps=1, **options)


guided = partial(one_step, attack_maximises="guided")  # so its one step climbs the cross-entropy
OBJECTIVES = {
    "pgd-at": one_step(im.AdversarialTraining, label_smoothing=0.2),
    "own radius": one_step(OwnRadius, label_smoothing=0.2, wrong=0.5, right=1.25),
    "sup-comp-sum": one_step(im.SupCompSum, tau=1.4, label_smoothing=0.1),
    "drawn rival": one_step(NearRivals, smoothing=0.2, draw=0.5),
    "ramp": one_step(NearRivals, smoothing=0.1, ramp=1),
    "even rivals": one_step(NearRivals, ramp=1, evenness=0.2),
    "brier": guided(im.AdversarialTraining, loss=brier),
    "squared hinge": guided(im.AdversarialTraining, loss=squared_hinge),
    "self-distillation": one_step(SelfDistillation, trust=(0.2, 0.6), temperature=(1.5, 1.5)),
    "nuat": guided(NuAT, weight=8),
    "nuat, milder": guided(NuAT, weight=4),
    "hinged square": guided(HingedSquare),
    "trades": guided(im.TRADES),
    "adv-comp-sum": guided(im.AdvCompSum, rho=1, nu=0.5),
    "adv-comp-sum, smoothed": guided(im.AdvCompSum, rho=1, nu=0.8, label_smoothing=0.2),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("out")
    parser.add_argument("labels", nargs="*", help="by default, all")
    parser.add_argument("--teacher", help="a robust run that held out the same images, which adds `distillation`")
    given = parser.parse_args()
    if given.teacher:
        OBJECTIVES["distillation"] = one_step(Distillation, share=0.8).with_state(teacher=im.load(given.teacher))
    chosen = {label: OBJECTIVES[label] for label in given.labels or OBJECTIVES}
    print(im.compare(SETTINGS, data=given.data, objectives=chosen, seeds=1, out=given.out))
