"""The bookkeeping that every attack shares: which examples still stand, and the inputs that broke the others."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace

import torch
from torch import Tensor

from ironmargin.attacks.scores import Score, rivals
from ironmargin.attacks.target import Target, even_size
from ironmargin.errors import InputError
from ironmargin.runtime.guards import Model, attacking
from ironmargin.settings import check_number
from ironmargin.threats import Threat
from ironmargin.threats.lp import region_around

BATCHES_A_BLOCK = 2  # so that the model's batches stay over half full while half the rows drop out


class Search:
    """One attack on the examples x. `x_adv` holds its best inputs, and `error` how often the model gets them wrong.

    Where the attack fails, `x_adv` is x or, with `keeps_failures`, the best point of the last run.
    """

    def __init__(
        self,
        target: Target,
        x: Tensor,
        y: Tensor,
        threat: Threat,
        generator: torch.Generator,
        *,
        keeps_failures: bool = False,
    ) -> None:
        self.target, self.threat, self.generator, self.keeps_failures = target, threat, generator, keeps_failures
        self.x = x.detach().clone(memory_format=torch.contiguous_format)  # also frees it from inference mode
        self.y = y.clone()
        self.x_adv = self.x.clone()
        self.error = torch.zeros(len(x), device=x.device)
        target.prepare(self.x)

    @property
    def found(self) -> Tensor:
        """Which examples are broken: for a random model, in at least half of its passes."""
        return self.error >= 0.5

    def rivals(self, count: int) -> Tensor:
        """Each example's `count` highest-scoring wrong classes, [B, count]."""
        return rivals(self.target.logits(self.x), self.y, count)

    def blocks(
        self, aims: Tensor | None = None, wanted: Tensor | None = None, *, geometry: Threat | None = None
    ) -> Iterator["Block"]:
        """Blocks of runs: one run an example for each column of target classes `aims`, [B, K], where `wanted`.

        A column's runs come before the next one's, and those of a broken example are skipped. Few examples share a
        block between several columns, which keeps the model's batches full. The runs move in `geometry`, if given,
        and what they find is still projected into the threat's set.
        """
        aims = self.y[:, None] if aims is None else aims
        queue = (torch.ones_like(aims, dtype=torch.bool) if wanted is None else wanted).T.nonzero()
        while len(queue := queue[self.error[queue[:, 1]] < 1]):
            size = even_size(len(queue), BATCHES_A_BLOCK * self.target.batch_size)
            (column, owner), queue = queue[:size].unbind(1), queue[size:]
            yield Block(self, owner, column, aims[owner, column], geometry or self.threat)

    def offer(self, owner: Tensor, points: Tensor) -> None:
        """Put points to the model itself, and keep those that fool it more often than their example's best."""
        points = self.threat.project(self.x[owner], points)
        error = self.target.error_rate(points, self.y[owner])
        better = error > self.error[owner]
        self.store(owner[better], points[better], error[better])

    def store(self, owner: Tensor, points: Tensor, error: Tensor) -> None:
        """Make these the examples' best inputs. Where an example has several, the one with the most error wins."""
        order = error.argsort(stable=True)
        ranks = torch.arange(len(owner), device=owner.device)
        best = torch.full_like(self.y, -1).scatter_reduce_(0, owner[order], ranks, "amax")
        chosen = order[best[best >= 0]]
        self.x_adv[owner[chosen]], self.error[owner[chosen]] = points[chosen], error[chosen]


class Block:
    """Runs that advance together. Every tensor in `state` has a row for each, and loses it when its example breaks."""

    def __init__(self, search: Search, owner: Tensor, column: Tensor, aim: Tensor, geometry: Threat) -> None:
        self.search = search
        self.region = region_around(geometry, search.x.index_select(0, owner))
        self.state = SimpleNamespace(owner=owner, column=column, aim=aim, y=search.y[owner])

    def __len__(self) -> int:
        return len(self.state.owner)

    def full(self, value: float) -> Tensor:
        """One number for each run, [B, 1]."""
        return self.region.x.new_full((len(self), 1), value)

    def read(self, score: Score, *, gradient: bool = True, precise: Tensor | None = None) -> None:
        """Set the state's `value` [B, 1], `suspect` [B] and `slope` [B, D] from the model at its `offset`."""
        s = self.state
        point = self.region.point(s.offset)
        reading = self.search.target.read(point, s.y, s.aim, score, gradient=gradient, precise=precise)
        s.value, s.suspect = reading.value.to(point.dtype)[:, None], reading.suspect
        if reading.gradient is not None:
            s.slope = self.region.grad(reading.gradient)

    def drop_broken(self) -> bool:
        """Check the suspect offsets, drop the runs whose example is now broken, and say whether any are left."""
        s = self.state
        if s.suspect.any():
            self.search.offer(s.owner[s.suspect], self.region.point(s.offset)[s.suspect])
            self.keep(self.search.error[s.owner] < 1)
        return len(self) > 0

    def visit(self, score: Score, *, gradient: bool = True, precise: Tensor | None = None) -> bool:
        """`read`, then `drop_broken`."""
        self.read(score, gradient=gradient, precise=precise)
        return self.drop_broken()

    def remember_best(self) -> Tensor:
        """Keep each run's highest `value` in `top` and its offset in `best`. Gives 1 where it is new and 0 elsewhere.

        Rows are chosen with lerp, which is exact at 0 and 1 and several times quicker than `where` on a CPU.
        """
        s = self.state
        if not hasattr(s, "best"):
            s.best, s.top = s.offset.clone(), self.full(-torch.inf)
        improved = (s.value > s.top).to(s.offset.dtype)
        s.best.lerp_(s.offset, improved)
        s.top = torch.fmax(s.top, s.value)
        return improved

    def keep(self, wanted: Tensor) -> None:
        """Go on with the runs marked in `wanted` only."""
        if not wanted.all():
            kept = wanted.nonzero().squeeze(1)
            self.region.keep(kept)
            vars(self.state).update({name: rows.index_select(0, kept) for name, rows in vars(self.state).items()})

    def finish(self, offset: Tensor) -> None:
        """Leave the runs' best offsets as the result for examples that have nothing better."""
        search, owner, points = self.search, self.state.owner, self.region.point(offset)
        if search.target.gradient_samples > 1:
            search.offer(owner, points)
        elif search.keeps_failures:
            search.store(owner, search.threat.project(self.region.x, points), search.error[owner])


def run_alone(
    attack: Callable[[Search], None],
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    generator: torch.Generator | None,
    gradient_samples: int = 1,
) -> Tensor:
    """Run an attack under the public functions' contract, and give its inputs."""
    if not isinstance(threat, Threat):
        raise InputError(f"threat must be a Threat such as im.Linf(8 / 255), not {threat!r}.")
    threat.check(x)
    check_count("gradient_samples", gradient_samples)
    if not isinstance(y, Tensor) or y.is_floating_point() or y.shape != x.shape[:1]:
        seen = f"{y.dtype} of shape {list(y.shape)}" if isinstance(y, Tensor) else type(y).__name__
        raise InputError(f"Labels must be an integer tensor of shape [{len(x)}], one class an example, not {seen}.")
    with attacking(model) as forward, torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        x = x.detach().to(torch.promote_types(x.dtype, torch.float32), copy=True)
        if len(x) == 0:
            return x
        target = Target(forward, gradient_samples=gradient_samples)
        generator = generator or torch.Generator(x.device).manual_seed(0)
        search = Search(target, x, y.to(x.device, torch.int64), threat, generator, keeps_failures=True)
        n_classes = target.n_classes
        if y.min() < 0 or y.max() >= n_classes:
            raise InputError(
                f"Labels run from {int(y.min())} to {int(y.max())}, but the model has classes 0 to {n_classes - 1}."
            )
        search.error = target.error_rate(search.x, search.y)
        if threat.eps > 0:
            attack(search)
        return search.x_adv


def check_count(name: str, value: int) -> None:
    """Refuse a budget that is not a whole number of at least 1."""
    check_number(name, value, at_least=1)
    if not isinstance(value, int):
        raise InputError(f"{name} must be a whole number, not {value!r}.")
