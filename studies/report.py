"""Write the tables and the picture of the small sets from their records. It trains nothing."""

import re
from itertools import product
from pathlib import Path

import finetuning
import long_tail
import numpy as np
import photographs
from ledger import RECORDS, Cell, flags, score, table
from matplotlib.figure import Figure
from scipy.stats import t as student
from small_sets import LABELS, LONG_TAIL, SETS, TASKS
from wrong_labels import BOUNDED, FAMILY, QUB, SMOOTHED, TRIALS, chosen, finals

DOCS = Path(__file__).parents[1] / "docs"
KINDS = ("clean", "robust")
CELLS = [Cell(data, labels) for data in SETS for labels in LABELS]


def title(cell):
    return f"{SETS[cell.data].title}, {LABELS[cell.labels]}"


def verdicts(runs, kind, part="test"):
    """[seeds, examples]"""
    return np.array([score(run[part]) if kind == "score" else flags(run[part], kind) for run in runs])


def pair(runs, part="test"):
    return " / ".join(f"{verdicts(runs, kind, part).mean():.1f}" for kind in KINDS)


def gap(runs, baseline, kind):
    """The mean difference and its 95% interval over seeds and examples, as `ironmargin compare` defines it."""
    differences = verdicts(runs, kind) - verdicts(baseline, kind)
    seeds, examples = differences.shape
    over_seeds = student.ppf(0.975, seeds - 1) ** 2 * differences.mean(1).var(ddof=1) / seeds if seeds > 1 else 0
    return differences.mean(), np.sqrt(over_seeds + 1.96**2 * differences.mean(0).var(ddof=1) / examples)


def signed(mean, interval=None):
    return f"{mean:+.1f}".replace("-", "−") + ("" if interval is None else f" ± {interval:.1f}")


def tuned(cell, objectives=TRIALS):
    """Each objective's final runs, or None unless all are there."""
    names = {label: chosen(cell, trials) for label, trials in objectives.items()}
    runs = {label: name and finals(cell, objectives[label][name]) for label, name in names.items()}
    return runs if all(runs.values()) else None


def best_of(runs):
    return max(runs.values(), key=lambda each: verdicts(each, "score").mean())


def headline(done):
    rows, gaps = [], []
    for cell, runs in done.items():
        default = finals(cell, BOUNDED)
        gaps.append(gap(default, best_of(runs), "score"))
        figures = (f"**{pair(each)}**" if each == best_of(runs) else pair(each) for each in runs.values())
        rows.append([title(cell), *figures, pair(default), signed(*gaps[-1]) if any(gaps[-1]) else "0"])
    rows.append(["Mean", *[""] * (len(TRIALS) + 1), signed(np.mean([mean for mean, _ in gaps]))])
    return table(["Data and labels", *TRIALS, "The default, untuned", "Its score minus the best"], rows)


def picture(done):
    figure = Figure(figsize=(9, 1.3 + 0.62 * len(done)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True, sharex=True)
    styles = {"TRADES": ("#555555", "s"), "PSAL": ("#0072b2", "^"), "ADV-COMP-SUM": ("#d55e00", "o")}
    for axes, kind in zip(panels, reversed(KINDS), strict=True):
        for place, (label, (colour, marker)) in enumerate(styles.items()):
            means, intervals = zip(*(gap(runs[label], runs["PGD-AT"], kind) for runs in done.values()), strict=True)
            rows = np.arange(len(done)) + 0.22 * (place - 1)
            axes.errorbar(means, rows, xerr=intervals, fmt=marker, color=colour, label=label, markersize=5)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_xlabel(f"Points of {kind} accuracy above tuned PGD-AT")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="x", alpha=0.25)
    panels[0].set_yticks(range(len(done)), [title(cell).replace(", ", ",\n") for cell in done])
    panels[0].set_ylim(len(done) - 0.5, -0.5)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(DOCS / "images" / "wrong-labels.png", dpi=130)


def final_runs(cell, runs):
    """With the two untuned defaults and QUB, where they were run."""
    named = {f"{label}, {chosen(cell, TRIALS[label])}": each for label, each in runs.items()}
    untuned = {"PGD-AT, bounded, τ = 1.5": BOUNDED, "PGD-AT, smoothing 0.2": SMOOTHED, "QUB": QUB}
    named |= {f"{name}, untuned": finals(cell, trial) for name, trial in untuned.items() if name not in named}
    best = best_of(runs)
    rows = [
        [
            name,
            f"{np.mean([run['training_accuracy'] for run in each]):.1f}",
            pair(each),
            signed(*gap(each, best, "score")) if each != best else "the best",
            pair(each, "test_best"),
            pair(each, "test_last"),
        ]
        for name, each in named.items()
        if each
    ]
    columns = ["Training", "Test", "Score minus the best tuned", "Best checkpoint", "Last checkpoint"]
    return table(["Three seeds", *columns], rows)


def trials(cell, objectives=TRIALS):
    runs = {(label, name): cell.run(trial) for label, each in objectives.items() for name, trial in each.items()}
    rows = [[*key, f"{run['training_accuracy']:.1f}", pair([run], "held_out")] for key, run in runs.items() if run]
    return table(["Objective", "Trial", "Training", "Held out"], rows) if len(rows) > 1 else None


def family(cell):
    rows = []
    for kind, taus in FAMILY.items():
        runs = {tau: finals(cell, taus[tau]) for tau in sorted(taus)}
        measure = "robust" if kind == "adversary" else "clean"
        for tau, these in runs.items():
            if these and runs[1]:
                lead = "" if tau == 1 else f"{signed(*gap(these, runs[1], measure))} {measure}"
                training = f"{np.mean([run['training_accuracy'] for run in these]):.1f}"
                rows.append([kind.capitalize(), str(tau), training, pair(these), lead])
    return table(["Comp-sum loss", "τ", "Training", "Test", "Minus τ = 1"], rows) if rows else None


def imbalanced(cell):
    if not (runs := tuned(cell, long_tail.TRIALS)):
        return []
    rows = [
        [label, pair(each), "" if label == "Sampling" else signed(*gap(each, runs["Sampling"], "score"))]
        for label, each in runs.items()
    ]
    return [table(["Three seeds", "Test", "Score minus sampling"], rows), trials(cell, long_tail.TRIALS)]


def settings(cell, named):
    """Each trial, and those that were tested beside the first."""
    runs = {name: run for name, trial in named.items() if (run := cell.run(trial))}
    rows = [
        [f"`{name}`", f"{run['training_seconds']:.0f}", f"{run['training_accuracy']:.1f}", pair([run], "held_out")]
        for name, run in runs.items()
    ]
    tested = {name: each for name in runs if (each := finals(cell, named[name]))}
    if not tested:
        return []
    first = next(iter(tested.values()))
    gaps = [
        [f"`{name}`", pair(each), *(signed(*gap(each, first, kind)) for kind in (*KINDS, "score") if each != first)]
        for name, each in tested.items()
    ]
    gaps[0] += [""] * 3
    return [
        table(["Tested", "Test", "Gain, clean", "Gain, robust", "Gain in score"], gaps),
        table(["Trial", "Seconds", "Training", "Held out"], rows),
    ]


def details(done):
    sections = {title(cell): [final_runs(cell, runs), trials(cell), family(cell)] for cell, runs in done.items()}
    sections |= {f"{about.title}, with a long tail": imbalanced(Cell(data, LONG_TAIL)) for data, about in SETS.items()}
    sections["Settings for 4,000 photographs"] = settings(Cell("cifar10", "clean"), photographs.TRIALS)
    for (task, about), model in product(TASKS.items(), finetuning.MODELS):
        sections[f"Fine-tuning the {model} on {about.title}"] = settings(Cell(task, "clean"), finetuning.trials(model))
    return "\n\n".join("\n\n".join([f"## {name}", *filter(None, each)]) for name, each in sections.items() if any(each))


def fill(page, text):
    start, end = "<!-- written by studies/report.py -->\n", "\n<!-- end -->"
    old = page.read_text(encoding="utf-8")
    page.write_text(re.sub(f"{start}.*{end}", lambda _: f"{start}\n{text}\n{end}", old, flags=re.S), encoding="utf-8")


if __name__ == "__main__":
    done = {cell: runs for cell in CELLS if (runs := tuned(cell)) and finals(cell, BOUNDED)}
    fill(RECORDS / "README.md", details(done))
    fill(DOCS / "results.md", headline(done))
    picture(done)
