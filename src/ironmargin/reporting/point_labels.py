"""Names beside a chart's points, placed so that they cover neither each other nor a point."""

from collections.abc import Sequence

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.transforms import Bbox

Point = tuple[float, float]

# The sides of a point to try, in order. Distances are in typographic points.
_SIDES = ((0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, -1), (-1, 1), (1, -1))
_GAP, _MARKER_RADIUS = 7, 4
_HORIZONTAL, _VERTICAL = {-1: "right", 0: "center", 1: "left"}, {-1: "top", 0: "center", 1: "bottom"}


class PointLabels(Artist):
    """Each name takes the first free side of its point, earlier names first. One that finds none is left out.

    It is an artist because a text's size among the points is known only at drawing, after the figure's layout.
    """

    def __init__(self, axes: Axes, names: Sequence[tuple[str, Point, str]], points: Sequence[Point]) -> None:
        super().__init__()
        self._plot, self._points = axes, points
        self._texts = [
            axes.annotate(name, point, (0, 0), textcoords="offset points", size=8, color=colour, in_layout=False)
            for name, point, colour in names
        ]
        self.set(zorder=0, in_layout=False)  # before the texts that it moves

    def draw(self, renderer: RendererBase) -> None:
        radius = _MARKER_RADIUS * self._plot.figure.dpi / 72
        taken = [Bbox([centre, centre]).padded(radius) for centre in self._plot.transData.transform(self._points)]
        for text in self._texts:
            text.set_visible(True)
            for x, y in _SIDES:
                gap = _GAP / abs(complex(x, y))
                text.set(position=(gap * x, gap * y), ha=_HORIZONTAL[x], va=_VERTICAL[y])
                box = text.get_window_extent(renderer)
                if all(self._plot.bbox.contains(*corner) for corner in box.corners()) and not box.count_overlaps(taken):
                    taken.append(box.padded(radius / 2))
                    break
            else:
                text.set_visible(False)
