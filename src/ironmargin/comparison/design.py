"""A study made concrete: which runs it needs, how they are scored, and which trial each objective goes on with."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ironmargin.comparison.candidates import Candidate, check_distinct, resolve
from ironmargin.comparison.jobs import Job, Measure
from ironmargin.comparison.study import Study
from ironmargin.config.settings import parse_config
from ironmargin.errors import InputError
from ironmargin.formatting import settings_text
from ironmargin.reporting.results import Measurement, RunRecord
from ironmargin.runtime.console import progress

Runs = Mapping[str, RunRecord]


def score_of(candidate: Candidate, measure: Measure, runs: Runs) -> Measurement | None:
    run = runs.get(candidate.name_among(runs))
    return run.scores.get(measure.name) if run else None


def has_diverged(candidate: Candidate, runs: Runs) -> bool:
    run = runs.get(candidate.name_among(runs))
    return run is not None and run.diverged


@dataclass(frozen=True)
class Design:
    """`candidates` has each label's grid, at its first seed. `confirming` is empty, or the second protocol and then
    the usual one, on the same examples."""

    study: Study
    candidates: dict[str, list[Candidate]]
    trial: Measure
    final: Measure
    pgd40: Measure
    confirming: tuple[Measure, ...]
    device: str

    @property
    def every_candidate(self) -> list[Candidate]:
        return [candidate for candidates in self.candidates.values() for candidate in candidates]

    @property
    def imbalanced(self) -> bool:
        return self.study.options.choose == "balanced-robust" or any(c.imbalanced for c in self.every_candidate)

    @property
    def choose(self) -> str:
        if not any(candidate.is_adversarial for candidate in self.every_candidate):
            return self.study.options.choose or "clean"
        return self.study.options.choose or ("balanced-robust" if self.imbalanced else "robust")

    def trials(self, label: str) -> list[Candidate]:
        seed, candidates = self.study.options.trial_seed, self.candidates[label] if self.study.is_tuned else []
        return candidates if seed is None else [candidate.with_seed(seed) for candidate in candidates]

    def floor_trials(self) -> list[Candidate]:
        """The trials that the floor on clean accuracy refers to."""
        if not isinstance(floor := self.study.floor(), tuple):
            return []
        label, wanted = floor
        return [c for c in self.trials(label) if all(v in (c.config.get(k), c.point.get(k)) for k, v in wanted.items())]

    def floor(self, runs: Runs) -> float | None:
        if not isinstance(floor := self.study.floor(), tuple):
            return floor
        scores = [score for trial in self.floor_trials() if (score := score_of(trial, self.trial, runs))]
        return max(scores, key=lambda score: self._rank(score, None)).clean_accuracy if scores else None

    def _rank(self, score: Measurement, floor: float | None) -> tuple[bool, float, float, float]:
        """A constant answer ranks last. Below the floor, the nearest to it ranks first."""
        shortfall = max(0.0, (floor or 0) - score.clean_accuracy)
        figure = getattr(score, f"{self.choose.replace('-', '_')}_accuracy")
        return not score.collapsed, -shortfall, figure, score.clean_accuracy

    def chosen(self, label: str, runs: Runs) -> Candidate | None:
        """None until all objectives' trials are in, and if all of this one's diverged."""
        if not self.study.is_tuned:
            return self.candidates[label][0]
        if self.trial_jobs(runs, Path()):
            return None
        floor, scores = self.floor(runs), (score_of(trial, self.trial, runs) for trial in self.trials(label))
        ranked = [(self._rank(s, floor), c) for s, c in zip(scores, self.candidates[label], strict=True) if s]
        return max(ranked, key=lambda pair: pair[0])[1] if ranked else None

    def finals(self, label: str, runs: Runs) -> list[Candidate]:
        chosen = self.chosen(label, runs)
        return [chosen.with_seed(chosen.seed + index) for index in range(self.study.options.seeds)] if chosen else []

    def trial_jobs(self, runs: Runs, folder: Path) -> list[Job]:
        turns = zip(*map(self.trials, self.candidates), strict=True)
        return _missing(((trial, (self.trial,), None) for turn in turns for trial in turn), runs, folder)

    def final_jobs(self, runs: Runs, folder: Path) -> list[Job]:
        """Seed by seed, so that a study that is cut short has treated all objectives alike."""
        turns = zip(*filter(None, (self.finals(label, runs) for label in self.candidates)), strict=True)
        wanted = (
            (candidate, (self.final, self.pgd40, *(self.confirming if index == 0 else ())), self.final)
            for index, turn in enumerate(turns)
            for candidate in turn
        )
        return _missing(wanted, runs, folder)


def _missing(
    wanted: Iterator[tuple[Candidate, tuple[Measure, ...], Measure | None]], runs: Runs, folder: Path
) -> list[Job]:
    """A job for each run that lacks a score. It lists all of them, since a run whose folder is gone is trained anew."""
    jobs: dict[str, Job] = {}
    for candidate, measures, headline in wanted:
        name = candidate.name_among(runs)
        if name not in runs or not (runs[name].diverged or all(m.name in runs[name].scores for m in measures)):
            listed = (*measures, *(jobs[name].measures if name in jobs else ()))
            distinct = {measure.name: measure for measure in reversed(listed)}  # the first of each name stays
            jobs[name] = Job(candidate, folder / name, tuple(distinct.values()), headline)
    return list(jobs.values())


def _check_budgets(candidates: Mapping[str, list[Candidate]]) -> None:
    """The default number of epochs follows the batch size, which each objective may choose for itself."""
    epochs = {label: sorted({c.config["training.epochs"] for c in each}) for label, each in candidates.items()}
    if len(set(map(tuple, epochs.values()))) > 1:
        uneven = ", ".join(f"{label} {' or '.join(map(str, counts))}" for label, counts in epochs.items())
        raise InputError(f"The objectives would get different numbers of epochs by default: {uneven}. Give --epochs.")


def make_design(study: Study) -> Design:
    """Checks every run of the study, before any is trained."""
    config = parse_config(study.shared)
    given, confirm = config.evaluation, study.options.confirm
    if given.split == "none":
        raise InputError("A comparison scores its runs. Set evaluation.split to test or validation.")
    usual = given.model_copy(update={"radii": ()})

    def measure(**changes: object) -> Measure:
        return Measure(usual.model_copy(update=changes), config.seed)

    final = measure(radii=given.radii if "radii" in given.model_fields_set else ())
    trial_protocol = "pgd40" if given.protocol == "pgd40" else "fast"
    trial = measure(split="validation", protocol=trial_protocol, limit=None, sample=None)
    confirming: tuple[Measure, ...] = ()
    if confirm is not None:
        second = confirm.protocol if "protocol" in confirm.model_fields_set else "autoattack"
        confirming = tuple(
            measure(protocol=protocol, limit=confirm.limit, sample=confirm.sample)
            for protocol in (second, given.protocol)
        )

    candidates: dict[str, list[Candidate]] = {entry.label: [] for entry in study.entries}
    with progress("Checking the settings", sum(len(study.points(entry)) for entry in study.entries)) as bar:
        for entry in study.entries:
            for point in study.points(entry):
                candidates[entry.label].append(resolve(study, entry, point, [m.config for m in (final, *confirming)]))
                bar.advance()
            check_distinct(candidates[entry.label])
    _check_budgets(candidates)
    design = Design(study, candidates, trial, final, measure(protocol="pgd40"), confirming, config.device)
    if isinstance(floor := study.floor(), tuple) and not design.floor_trials():
        raise InputError(
            f"The floor on clean accuracy refers to {floor[0]} at {settings_text(floor[1])}, which is not one of its "
            "trials. Add that to its grid, and name settings in full, as in objective.beta=6."
        )
    return design
