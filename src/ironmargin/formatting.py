"""Figures and settings as people read them."""

import json
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

PROTOCOLS = {
    "fast": "fast",
    "pgd40": "PGD-40",
    "autoattack": "AutoAttack",
    "reference": "reference AutoAttack",
    "none": "custom",
}
SPLITS = {"test": "test", "validation": "held-out"}


def percent(share: float) -> str:
    """To one decimal, and never rounded up to all or down to none."""
    shown = f"{share:.1%}"
    return f"{share:.3%}" if shown in ("0.0%", "100.0%") and 0 < share < 1 else shown


def points(difference: float, *, signed: bool = False) -> str:
    """A difference of two shares, in percentage points."""
    return (f"{100 * difference:+.1f}" if signed and difference else f"{100 * difference + 0:.1f}").replace("-", "−")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def duration(seconds: float) -> str:
    for unit, length, until in (("s", 1, 120), ("min", 60, 120), ("h", 3600, 48)):
        if seconds < until * length:
            return f"{seconds / length:.{int(seconds < 10 * length)}f} {unit}"
    return f"{seconds / 86400:,.0f} days"


def value_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False).replace('"', "")


def settings_text(settings: Mapping[str, Any]) -> str:
    """Dotted settings without their sections: "nu=0.5, lr=0.1"."""
    return ", ".join(f"{key.rpartition('.')[2]}={value_text(value)}" for key, value in settings.items())


def last_part(name: str) -> str:
    """A path's last part, and any other name as it is."""
    return PurePath(name).name or name
