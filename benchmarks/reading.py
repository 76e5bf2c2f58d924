"""How the CPU time of reading and encoding a table grows with its rows, its columns and its categories.

    python benchmarks/reading.py

Each case is measured at the usual size and at ten times that, so a linear reader gives a ratio of about 10 or less.
"""

import tempfile
import time
from pathlib import Path

import numpy as np

from ironmargin.data import DataConfig, load_data

USUAL = {"rows": 10_000, "columns": 20, "categories": 50}


def write(path: Path, rows: int, columns: int, categories: int) -> None:
    """In turn: numbers, numbers of which a tenth are missing, 0 and 1, and text."""
    rng, cells = np.random.default_rng(0), []
    for index in range(columns):
        numbers = np.char.mod("%.2f", rng.normal(100, 30, rows))
        kinds = (
            numbers,
            np.where(rng.random(rows) < 0.1, "", numbers),
            np.char.mod("%d", rng.random(rows) < 0.05),
            np.char.mod("kind%d", rng.integers(categories, size=rows)),
        )
        cells.append(kinds[index % 4])
    cells.append(np.char.mod("%d", rng.integers(2, size=rows)))
    header = ",".join([*(f"c{index}" for index in range(columns)), "label"])
    path.write_text("\n".join([header, *map(",".join, zip(*cells, strict=True))]))


def seconds(path: Path, **size: int) -> float:
    write(path, **size)
    times = []
    for _ in range(3):
        start = time.process_time()
        data = load_data(DataConfig(source=str(path)))
        assert len(data.train) + len(data.test) == size["rows"] and len(data.schema.sources) == size["columns"]
        times.append(time.process_time() - start)
    return min(times)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "table.csv"
        usual = seconds(file, **USUAL)
        print(f"{USUAL}: {usual:.2f} s")
        for name, count in USUAL.items():
            taken = seconds(file, **USUAL | {name: 10 * count})
            print(f"{10 * count:,} {name}: {taken:.2f} s, {taken / usual:.1f} times as long")
