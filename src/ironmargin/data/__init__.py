"""Users' files as labelled tensors. `kinds` reads each format; the rest is common to all of them."""

from typing import TYPE_CHECKING

from ironmargin.lazy import lazy_exports

if TYPE_CHECKING:
    from ironmargin.data.config import DataConfig
    from ironmargin.data.dataset import Data
    from ironmargin.data.load import load_data, load_extra
    from ironmargin.data.split import Split
    from ironmargin.data.unlabelled import read_inputs

__all__ = ["Data", "DataConfig", "Split", "load_data", "load_extra", "read_inputs"]

_EXPORTS = {
    "config": "DataConfig",
    "dataset": "Data",
    "load": "load_data load_extra",
    "split": "Split",
    "unlabelled": "read_inputs",
}
__getattr__ = lazy_exports(__name__, _EXPORTS)
