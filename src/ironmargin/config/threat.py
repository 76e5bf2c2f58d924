"""The `threat` section of a configuration."""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from pydantic import Field, field_validator, model_validator

from ironmargin.errors import InputError
from ironmargin.runtime.tasks import is_signal
from ironmargin.runtime.user_code import names_code, refuse_stored_code
from ironmargin.settings import Number, Settings, parse_number, plain, validated
from ironmargin.tabular.rules import ColumnRule, check_units, over_rows, rules_by_name

if TYPE_CHECKING:
    from ironmargin.data import Data
    from ironmargin.threats import Lp, Threat

_BALL = re.compile(r"(l(?:inf|\d[\d.]*))(?::([^,]+))?", re.IGNORECASE)

_RULES = ("columns", "categories", "goal")


class Typed(tuple[str, ...]):
    """The texts of `--threat`. No file can hold this type, so it tells them from a spec that was read."""


class NoRadiusError(InputError):
    """A command needs a radius, and neither the user nor the data gave one."""

    @classmethod
    def of(cls, data: str, norm: str = "linf", kind: str | None = None) -> Self:
        """`kind` is the data's, or "scaled" with --scale. Before the data is read, it is None."""
        hints = {
            "image": "such as 8/255 for natural images under ℓ∞",
            "table": "such as 0.1, in standard deviations of each column",
            "scaled": "in the units of --scale",
            None: "such as 8/255 for images, or 0.1 standard deviations for a table",
        }
        return cls(
            f"{data} has no usual {norm} radius. Give one with --eps, {hints.get(kind, 'in the units of the inputs')}. "
            "If you have a model, `ironmargin profile MODEL` suggests one, and without a model `ironmargin preview` "
            "shows several."
        )


class ThreatConfig(Settings):
    """What the attacker may change. The data supplies what is left out: its usual radius, its bounds and its scale.

    `norm`, `spec` and `record` are spellings of one thing, its `parts`, and nothing else reads them. A spec may name a
    file, but that file runs only if the command line or the Python call names it too.

    Attributes:
        norm: `linf`, `l2`, `l1` or another ℓp norm, such as `l3`. Without it or a `spec`, the norm is `linf`.
        eps: The radius, such as 8/255. A named data set has a usual one.
        bounds: The range that perturbed inputs stay in: that of the data, none, or `[low, high]`.
        scale: The unit of the radius in each channel: a number for each, or `channels` for their standard deviations.
        spec: The threat as `--threat` takes it, or a list of them, which makes a union.
        train_on: For such a union, whether to train on its `worst` part, as by default, or on one at `random`.
        record: The threat instance that a Python call gave, as the run stored it.
        columns: For a table, a rule for any column: its budget in its own units, its direction and its range.
        categories: For a table, how many categories may change in a row.
        goal: For a table, the only class that the attacker wants.
        plain: For a table, whether to allow the whole ball, with rows that could not exist.
    """

    norm: str | None = None
    eps: Number | None = Field(default=None, ge=0)
    bounds: Literal["data", "none"] | tuple[Any, Any] = "data"
    scale: Literal["channels"] | tuple[float, ...] | None = None
    spec: tuple[str, ...] | None = None
    train_on: Literal["worst", "random"] | None = None
    record: dict[str, Any] | None = None
    columns: dict[str, ColumnRule] = Field(default={})
    categories: int = Field(default=0, ge=0)
    goal: str | None = None
    plain: bool | None = None

    @field_validator("columns", mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        if not isinstance(rules := rules_by_name(value or {}), dict):
            return rules
        return {name: validated(ColumnRule, rule, prefix=name) for name, rule in rules.items()}

    @field_validator("goal", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        return value if value is None else str(value)

    @field_validator("bounds", mode="before")
    @classmethod
    def _null_is_none(cls, value: Any) -> Any:
        return "none" if value is None else plain(value)

    @field_validator("scale", mode="before")
    @classmethod
    def _as_units(cls, value: Any) -> Any:
        if value is None or value in ("none", "channels"):
            return None if value == "none" else value
        try:
            units = tuple(map(parse_number, value if isinstance(value, list | tuple) else str(value).split(",")))
        except InputError:
            units = ()
        if not any(units) or min(units) < 0:
            raise ValueError("Give channels, none, or a unit for each channel, as in 1,10,100. A 0 holds one still.")
        return units

    @model_validator(mode="after")
    def _named_once(self) -> Self:
        if self.spec and self.norm:
            raise ValueError("--threat and --norm both name the threat. Give one of them.")
        return self

    @property
    def parts(self) -> tuple[str | dict[str, Any], ...]:
        """The threat, however it was spelt: a text as `--threat` takes it, or an instance's record, for each part."""
        if not self.record or self.spec:
            return self.spec or (self.norm or "linf",)
        return tuple(self._union.get("parts", [self.record]))

    @property
    def _union(self) -> dict[str, Any]:
        return self.record.get("fields", {}) if self.record and self.record.get("norm") == "union" else {}

    @property
    def is_an_instance(self) -> bool:
        """Whether it was made in Python, and so brings its own bounds, scale and rules."""
        return isinstance(self.parts[0], dict)

    @property
    def is_a_ball(self) -> bool:
        """Whether it is one ℓp norm, whose radius is `eps` or else the data's usual one."""
        return not (self.spec or self.record)

    @property
    def names_code(self) -> bool:
        return any("code" in part if isinstance(part, dict) else names_code(part) for part in self.parts)

    def build(self, data: "Data", named: "Threat | Sequence[str] | None" = None) -> "Threat":
        """`named` is what the command line or a Python call gave: the texts of `--threat`, or an instance."""
        from ironmargin.tabular.threat import check_features, with_classes
        from ironmargin.threats import Threat

        threat = named if isinstance(named, Threat) else self._made(data, named or ())
        has_rules = threat is not named and not self.is_an_instance and any(p.column_lines() for p in threat.parts)
        if not has_rules and (unused := [key for key in _RULES if getattr(self, key)]):
            raise InputError(
                f"threat.{unused[0]} is for the rows of a table under an ℓp norm, and not for images, --plain-ball or "
                "a threat that was made in Python. Leave it out."
            )
        if self.scale and any(p.scale != self.scale_for(data) for p in threat.parts if p.is_lp or p.is_own):
            raise InputError("A threat that was made in Python has its own scale. Set it there, and leave out --scale.")
        threat.check_radius()
        if data.schema:
            check_features(threat, data.schema)
        return with_classes(threat, data.class_names)

    def scale_for(self, data: "Data") -> Any:
        """The units, shaped to broadcast over one example."""
        if self.scale is None:
            return data.scale
        channels, *others = shape = data.input_shape
        if data.kind == "table":
            raise InputError("--scale is for channels. Give a table's column its own budget with --column NAME=BUDGET.")
        if not others or (self.scale == "channels" and len(others) == 1 and not is_signal(shape)):
            raise InputError(
                f"--scale is for channels, and an example has shape {list(shape)}. Save signals as [examples, "
                "channels, time], even if there is one channel."
            )
        units: Sequence[Any] = data.channel_deviations() if self.scale == "channels" else self.scale
        if len(units) != channels:
            raise InputError(
                f"--scale needs one number for each channel. It has {len(units)}, and an example of shape "
                f"{list(shape)} has {channels}, since channels come first."
            )
        for _ in others:
            units = [(unit,) for unit in units]
        return tuple(units)

    def _made(self, data: "Data", named: Sequence[str]) -> "Threat":
        from ironmargin.threats import Union

        if self.is_a_ball:
            return self._over_rows(self._ball(data), data)
        if not named and (files := [part for part in self.parts if isinstance(part, str) and names_code(part)]):
            cure = f"name it with --threat {files[0]} (threat= in Python). Or choose another threat"
            refuse_stored_code("The setting threat.spec", files[0], cure)
        # What was recorded with its size takes another from --eps. Two sizes in one command are refused.
        is_sized = not named and all(isinstance(part, dict) or ":" in part for part in self.parts)
        parts = [self._part(part, data, None if is_sized else self.eps) for part in named or self.parts]
        train_on = self._union.get("train_on") or self.train_on or "worst"
        threat = Union(*parts, train_on=train_on) if len(parts) > 1 or self._union else parts[0]
        is_kept = not is_sized or self.eps is None or (self.is_an_instance and self.eps == threat.given_eps)
        return threat if is_kept else threat.with_eps(self.eps or 0)

    def _part(self, part: str | dict[str, Any], data: "Data", eps: float | None) -> "Threat":
        from ironmargin.threats import parse_threat, threat_from_dict

        if isinstance(part, str):
            has_units = _BALL.fullmatch(part.strip()) or names_code(part)  # as a patch or a rotation has not
            scale = self.scale_for(data) if has_units else data.scale
            threat = parse_threat(part, eps=eps, bounds=self._bounds(data), scale=scale)
            return threat if names_code(part) else self._over_rows(threat, data)
        try:
            return threat_from_dict(part | ({} if self.bounds == "data" else {"bounds": self._bounds(data)}))
        except (KeyError, TypeError) as error:
            raise InputError("threat.record is not as a run wrote it. Remove it, and give --threat.") from error

    def _over_rows(self, ball: "Threat", data: "Data") -> "Threat":
        if self.plain and data.schema:
            check_units(data.schema, ball.eps, {}, 0)
        if self.plain or data.schema is None or not ball.is_lp:
            return ball
        return over_rows(cast("Lp", ball), data.schema, self.columns, self.categories, self.goal, data.class_names)

    def _bounds(self, data: "Data") -> Any:
        return {"data": data.bounds, "none": None}[self.bounds] if isinstance(self.bounds, str) else self.bounds

    def _ball(self, data: "Data") -> "Threat":
        from ironmargin.threats import make_threat

        threat = make_threat(self.norm or "linf", 0, bounds=self._bounds(data), scale=self.scale_for(data))
        eps = data.usual_radius(threat.name) if self.eps is None and not self.scale else self.eps
        if eps is None and data.schema and (self.categories or any(rule.budget for rule in self.columns.values())):
            return threat  # what has no budget of its own stays as it is
        if eps is None:
            raise NoRadiusError.of(data.name, threat.name, "scaled" if self.scale else data.kind)
        return threat.with_eps(eps)

    def resolved(self, threat: "Threat") -> Self:
        """This section with what the data chose for `threat`."""
        chosen: dict[str, Any] = {} if self.spec else {"norm": threat.name, "eps": threat.given_eps}
        if any(part.column_lines() for part in threat.parts):
            chosen["plain"] = False
        return self.model_copy(update=chosen)


def normalised(section: Mapping[str, Any]) -> dict[str, Any]:
    """With the spec of one ℓp ball as `norm` and `eps`, and files named without their folders."""
    spec = section.get("spec")
    texts = [spec] if isinstance(spec, str) else spec
    if not (texts and isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts)):
        return dict(section)
    rest = {key: value for key, value in section.items() if key != "spec"}
    ball = _BALL.fullmatch(texts[0]) if len(texts) == 1 and not rest.get("norm") else None
    if ball and not (ball[2] and rest.get("eps") is not None):
        return rest | {"norm": ball[1].lower()} | ({"eps": ball[2]} if ball[2] else {})
    return rest | {"spec": [PurePath(text).name if names_code(text) else text for text in texts]}


def layered(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """`later` on top of a section. A column keeps its rule unless it is given another."""
    kept = _inherited(earlier, later)
    if later.get("plain") or later.get("record") or all(map(names_code, later.get("spec") or ["linf"])):
        kept = {key: value for key, value in kept.items() if key not in _RULES}
    elif kept.get("plain") and any(map(later.get, _RULES)):
        del kept["plain"]
    if later.get("record"):
        kept.pop("scale", None)
    columns = [rules_by_name(section.get("columns") or {}) for section in (kept, later)]
    is_added = all(rules and isinstance(rules, dict) for rules in columns)
    return {**kept, **later} | ({"columns": columns[0] | columns[1]} if is_added else {})


def _inherited(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """What is left of a section under `later`. A size means nothing for another kind of threat."""
    kinds = ("norm", "spec", "record")
    is_another = any(later.get(key) and plain(later[key]) != plain(earlier.get(key)) for key in kinds)
    if not is_another or not any(section.get(key) for section in (earlier, later) for key in ("spec", "record")):
        return dict(earlier)
    # A bare `eps` is meant for whichever threat comes, unless that brings its own.
    is_sized = any(":" in str(text) and not names_code(text) for text in later.get("spec") or ())
    dropped = (*kinds, "eps") if is_sized or any(map(earlier.get, kinds)) else kinds
    return {key: value for key, value in earlier.items() if key not in dropped}
