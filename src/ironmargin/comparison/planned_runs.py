"""Each point of a study, checked and resolved, and described in a way that holds on any machine."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ironmargin.comparison.grids import Point
from ironmargin.comparison.record import TrainedRun
from ironmargin.comparison.study import Study, StudyEntry
from ironmargin.config.defaults import has_imbalanced_classes
from ironmargin.config.objective import title_of
from ironmargin.config.settings import PATH_KEYS, Config, flattened, parse_config, short_name
from ironmargin.data.cache import digest_of
from ironmargin.errors import InputError
from ironmargin.evaluation import EvaluationConfig
from ironmargin.formatting import last_part, settings_text
from ironmargin.models import ModelConfig, read_weights
from ironmargin.preparing.protocol import check_protocol
from ironmargin.preparing.run_plan import RunPlan, make_plan
from ironmargin.runtime.fingerprints import digest
from ironmargin.runtime.identity import MADE_BY
from ironmargin.runtime.world import World
from ironmargin.storage.folders import name_for
from ironmargin.storage.migrations import settings_in_a_name

# Where and how a run is carried out or scored, as opposed to what is learned.
_CIRCUMSTANCES = (
    *("device", "evaluation.", "data.stream", "data.encoding"),
    "training.compile",
    *("training.checkpoint_minutes", "training.tensorboard", "training.keep_every"),
)


@dataclass(frozen=True)
class PlannedRun:
    """One training run. `config` is resolved and dotted, and holds no path: the files' content is in `fingerprint`.

    `arguments` are those of `train` that no configuration can hold.
    """

    label: str
    point: Point
    settings: dict[str, Any]
    config: dict[str, Any]
    fingerprint: str
    objective: str
    is_adversarial: bool
    threat: str
    imbalanced: bool
    notes: tuple[str, ...]
    arguments: dict[str, Any]

    @property
    def seed(self) -> int:
        return self.config["seed"]

    def with_seed(self, seed: int) -> "PlannedRun":
        return replace(self, settings=self.settings | {"seed": seed}, config=self.config | {"seed": seed})

    def has_settings_of(self, run: TrainedRun) -> bool:
        """A setting that the record lacks counts only if it was asked for."""
        agrees = run.config.items() <= self.config.items()
        return agrees and flattened(self.settings).keys() & self.config.keys() <= run.config.keys()

    def name_among(self, runs: Mapping[str, TrainedRun]) -> str:
        """The name of the recorded run that this is, or a new one."""
        for name, run in runs.items():
            if run.fingerprint == self.fingerprint and self.has_settings_of(run):
                return name
        used = settings_in_a_name(self.config, flattened(Config().to_dict()))
        return name_for(short_name(self.config["objective.name"]), [used, self.fingerprint])


def _names_a_path(key: str, value: Any) -> bool:
    if key == "data.classes":
        return isinstance(value, str) and "," not in value  # a file of names
    return value is not None and (key in PATH_KEYS or (key == "model.spec" and ModelConfig(spec=value).names_a_file))


def portable(settings: Mapping[str, Any]) -> Point:
    """Dotted settings, with each file named without its folder."""
    return {key: last_part(str(value)) if _names_a_path(key, value) else value for key, value in settings.items()}


def without_folders(sentence: str, settings: Mapping[str, Any]) -> str:
    paths = [Path(value).expanduser() for key, value in flattened(settings).items() if key in PATH_KEYS and value]
    for path in (*(given.resolve() for given in paths), *paths):
        sentence = sentence.replace(str(path), last_part(str(path))) if len(path.parts) > 1 else sentence
    return sentence


def resolve(study: Study, entry: StudyEntry, point: Point, evaluations: list[EvaluationConfig]) -> PlannedRun:
    """Refuses whatever would stop this run or its evaluations. No test example is decoded."""
    settings = study.settings(entry, point)
    plan = make_plan(parse_config(settings), given=study.data, objective=entry.objective, threat=study.threat)
    if plan.held_out is None and study.is_tuned:
        raise InputError("Trials are scored on held-out training data, and there is none. Raise validation.examples.")
    for evaluation in evaluations:
        check_protocol(evaluation, plan.threat, plan.data)

    # Statistics that come from the data may differ in their last digit between machines.
    derived = {"model.mean", "model.std"} - flattened(settings).keys()
    config = {
        key: value
        for key, value in flattened(plan.config.to_dict()).items()
        if not key.startswith(_CIRCUMSTANCES) and key not in (*PATH_KEYS, *derived)
    }
    return PlannedRun(
        label=entry.label,
        point=portable(point),
        settings=settings,
        config=portable(config),
        fingerprint=_fingerprint(plan),
        objective=title_of(plan.objective),
        is_adversarial=plan.objective.is_adversarial,
        threat=f"{plan.threat} standard deviations" if plan.is_in_deviations else str(plan.threat),
        imbalanced=_is_imbalanced(plan),
        notes=(*plan.data.notes, *plan.notes, *(f"Warning: {warning}" for warning in plan.data.warnings)),
        arguments={
            "objective": entry.objective if isinstance(entry.objective, type) else plan.objective,
            "threat": study.threat,
            "data": study.data,
        },
    )


def _is_imbalanced(plan: RunPlan) -> bool:
    """Whether this run evens out the classes, or would if it were left to the trainer."""
    is_asked = plan.config.training.balance != "none" or str(plan.config.validation.select).startswith("balanced")
    return is_asked or has_imbalanced_classes(plan.train.labels)


def _fingerprint(plan: RunPlan) -> str:
    """The data's fingerprint, joined with the content of any other file that the run reads."""
    manifest, model = plan.manifest(World()), plan.config.model
    others: list[Any] = [manifest.extra_fingerprint]
    code = plan.own_objective and plan.own_objective.sha256, manifest.teacher_fingerprint, manifest.threat.get("code")
    others += filter(None, code)
    if model.weights:
        others.append(digest(tensor for _, tensor in sorted(read_weights(model.weights).items())))
    others += [vars(part)[MADE_BY] for part in plan.model.modules() if MADE_BY in vars(part)]
    return digest_of([manifest.fingerprint, *others]) if any(others) else manifest.fingerprint


def check_distinct(grid: list[PlannedRun]) -> None:
    """A trial that is listed twice would leave its objective with fewer than the others."""
    for position, planned in enumerate(grid):
        for earlier in grid[:position]:
            if (earlier.config, earlier.fingerprint) == (planned.config, planned.fingerprint):
                raise InputError(
                    f"Two trials of {planned.label} come to the same settings: {settings_text(earlier.point)} and "
                    f"{settings_text(planned.point)}. Change one of them."
                )
