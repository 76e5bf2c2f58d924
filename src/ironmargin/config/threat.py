"""The `threat` section of a configuration."""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ironmargin.errors import InputError
from ironmargin.runtime.user_code import names_code
from ironmargin.settings import Number, Settings, plain

if TYPE_CHECKING:
    from ironmargin.data import Data
    from ironmargin.threats import Threat

_BALL = re.compile(r"(l(?:inf|\d[\d.]*))(?::([^,]+))?", re.IGNORECASE)


class Typed(tuple[str, ...]):
    """The texts of `--threat`. No file can hold this type, so it tells them from a spec that was read."""


class ThreatConfig(Settings):
    """What the attacker may change. The data supplies what is left out: its usual radius, its bounds and its scale.

    A plain ball is `norm` and `eps`. Any other threat is its `spec`, or else the `record` of an instance. A spec may
    name a file, but that file runs only if the command line or the Python call names it too.

    Attributes:
        norm: `linf`, `l2`, `l1` or another ℓp norm, such as `l3`. Without it or a `spec`, the norm is `linf`.
        eps: The radius, such as 8/255. A named data set has a usual one.
        bounds: The range that perturbed inputs stay in: that of the data, none, or `[low, high]`.
        spec: The threat as `--threat` takes it, or a list of them, which makes a union.
        train_on: For such a union, whether to train on its `worst` part, as by default, or on one at `random`.
        record: The threat instance that a Python call gave, as the run stored it.
    """

    norm: str | None = None
    eps: Number | None = Field(default=None, ge=0)
    bounds: Literal["data", "none"] | tuple[Any, Any] = "data"
    spec: tuple[str, ...] | None = None
    train_on: Literal["worst", "random"] | None = None
    record: dict[str, Any] | None = None

    @field_validator("bounds", mode="before")
    @classmethod
    def _null_is_none(cls, value: Any) -> Any:
        return "none" if value is None else plain(value)

    @model_validator(mode="after")
    def _named_once(self) -> Self:
        if self.spec and self.norm:
            raise ValueError("--threat and --norm both name the threat. Give one of them.")
        return self

    def build(self, data: "Data", named: "Threat | Sequence[str] | None" = None) -> "Threat":
        """`named` is what the command line or a Python call gave: the texts of `--threat`, or an instance."""
        from ironmargin.threats import Threat

        if isinstance(named, Threat):
            threat = named
        elif self.spec:
            threat = self._from_spec(data, named or ())
        elif self.record:
            threat = self._from_record(data)
        else:
            threat = self._ball(data)
        threat.check_radius()
        return threat

    def _bounds(self, data: "Data") -> Any:
        return {"data": data.bounds, "none": None}[self.bounds] if isinstance(self.bounds, str) else self.bounds

    def _ball(self, data: "Data") -> "Threat":
        from ironmargin.threats import make_threat

        threat = make_threat(self.norm or "linf", 0, bounds=self._bounds(data), scale=data.scale)
        eps = data.usual_radius(threat.name) if self.eps is None else self.eps
        if eps is None:
            example = {
                "image": "8/255 for natural images under ℓ∞",
                "table": "0.1, in standard deviations of each column",
            }
            hint = f", such as {example[data.kind]}" if data.kind in example else ", in the units of the inputs"
            raise InputError(f"{data.name} has no usual {threat.name} radius. Give one with --eps{hint}.")
        return threat.with_eps(eps)

    def _from_spec(self, data: "Data", named: Sequence[str]) -> "Threat":
        from ironmargin.threats import Union, parse_threat

        if not named and (files := [text for text in self.spec or () if names_code(text)]):
            raise InputError(
                f"The threat {files[0]} is your own code, which a configuration or a run never makes us load. If you "
                f"trust that file, name it with --threat {files[0]} (threat= in Python), or choose another threat."
            )
        texts = named or self.spec or ()
        # A recorded spec takes another size from --eps. Two sizes in one command are refused.
        resized = self.eps is not None and not named and all(":" in text for text in texts)
        eps = None if resized else self.eps
        parts = [parse_threat(text, eps=eps, bounds=self._bounds(data), scale=data.scale) for text in texts]
        threat = parts[0] if len(parts) == 1 else Union(*parts, train_on=self.train_on or "worst")
        return threat.with_eps(self.eps or 0) if resized else threat

    def _from_record(self, data: "Data") -> "Threat":
        from ironmargin.threats import Union, threat_from_dict

        bounds = {} if self.bounds == "data" else {"bounds": self._bounds(data)}
        try:
            threat = threat_from_dict({**(self.record or {}), **bounds})
            if isinstance(threat, Union):
                parts = (threat_from_dict(part.to_dict() | bounds) for part in threat.parts)
                threat = Union(*parts, train_on=threat.train_on)
        except (KeyError, TypeError) as error:
            raise InputError("threat.record is not as a run wrote it. Remove it, and give --threat.") from error
        return threat if self.eps is None else threat.with_eps(self.eps)

    def resolved(self, threat: "Threat") -> Self:
        """This section with what the data chose for `threat`."""
        return self if self.spec else self.model_copy(update={"norm": threat.name, "eps": threat.eps})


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


def inherited(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """What is left of a section under `later`. A size means nothing for another kind of threat."""
    kinds = ("norm", "spec", "record")
    is_another = any(later.get(key) and plain(later[key]) != plain(earlier.get(key)) for key in kinds)
    if not is_another or not any(section.get(key) for section in (earlier, later) for key in ("spec", "record")):
        return dict(earlier)
    # A bare `eps` is meant for whichever threat comes, unless that brings its own.
    is_sized = any(":" in str(text) and not names_code(text) for text in later.get("spec") or ())
    dropped = (*kinds, "eps") if is_sized or any(map(earlier.get, kinds)) else kinds
    return {key: value for key, value in earlier.items() if key not in dropped}
