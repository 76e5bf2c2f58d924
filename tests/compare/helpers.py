import json

# Linear runs of six steps, scored by PGD-40 on 60 examples.
TINY = [
    *("--data", "digits", "--model", "linear", "--epochs", "1", "--batch-size", "256"),
    *("--set", "objective.attack_steps=1", "--set", "validation.examples=60", "--set", "validation.select=last"),
    *("--set", "evaluation.protocol=pgd40", "--set", "evaluation.limit=60"),
]


def read(folder):
    return json.loads((folder / "results.json").read_text(encoding="utf-8"))


def rows(folder):
    return {row["label"]: row for row in read(folder)["objectives"]}


def forbid_training(monkeypatch):
    def refuse(*arguments, **options):
        raise AssertionError("a run was trained")

    monkeypatch.setattr("ironmargin.comparison.jobs.train", refuse)
