"""The model as the attacks see it: batched, counted, and run as quickly as its answers allow."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ironmargin.attacks.scores import Score, lead
from ironmargin.frozen.form import PROBE_EXAMPLES, FastForm
from ironmargin.frozen.survey import Survey
from ironmargin.runtime.borrow import SEARCHING, Classifier
from ironmargin.runtime.devices import Batcher, has_bfloat16, memory_of, send
from ironmargin.runtime.outputs import unmasked

LARGE_PRODUCTS = 1_500_000  # multiply-adds an example, below which casts and copies cost what they save
# A small image is cheap to cast, so there fewer are enough: this many, and this many for each of its values.
SOME_PRODUCTS, PRODUCTS_A_FEATURE = 300_000, 400
PRODUCTS_A_CALL = 30_000_000  # which take about as long as the fixed costs of a pass
BFLOAT16_ERROR = 0.02  # the most error allowed in a logit, relative to the logits' spread
LARGEST_GRADIENT = 1e12
STEPS_BETWEEN_WAITS = 25  # of a search on an accelerator, which holds that many points of each run

Extras = Sequence[Tensor]


class Reading(NamedTuple):
    """What a search learns at its points. `suspect` marks those that may be misclassified."""

    value: Tensor
    suspect: Tensor
    gradient: Tensor | None


class Target:
    """Wraps `forward`, from `borrowed(model)`, for the attacks, and counts its calls in examples.

    A search may use the model's fast form and, with `bfloat16`, lower precision, if they agree with the model on the
    first examples. `logits` and `error_rate` are always the model's own answers. Left as None, `batch_size` and
    `bfloat16` are chosen from the model's size, not by timing it, so that a result can be repeated; they are known
    after `prepare`. For a random model, every answer is a mean over `gradient_samples` passes. `extras` are the model's
    further inputs, with a row for each input. `model` is the user's own object, for an attack of theirs to look into.
    """

    def __init__(
        self,
        forward: Classifier,
        *,
        batch_size: int | None = None,
        bfloat16: bool | None = False,
        gradient_samples: int = 1,
        model: object = None,
    ) -> None:
        self.forward, self.model = forward, model
        self.batch_size = batch_size or 0
        self.bfloat16 = bfloat16
        self.gradient_samples = gradient_samples
        self.forward_calls = 0
        self.gradient_calls = 0
        self.n_classes = 0
        self.noise = 0.0  # how far a margin in bfloat16 may be from the true one
        self._fast = FastForm(forward, exact_ends=True)
        self._survey = Survey()
        self._forward_batch = 0
        self._batchers = {False: Batcher(), True: Batcher()}  # without and with a gradient
        self._prepared = False

    @torch.no_grad()
    def prepare(self, x: Tensor, extras: Extras = ()) -> None:
        """Settle how to run the model, from a few inputs. Only the first call counts; the attacks make it."""
        if self._prepared or not len(x):
            return
        x, extras, wanted = x[:PROBE_EXAMPLES], pick(extras, slice(PROBE_EXAMPLES)), self.bfloat16
        first = self._batchers[False].map(lambda rows: self._call(x[rows], pick(extras, rows)), len(x), len(x))
        surveys = self._batchers[True].map(lambda rows: self._fast.survey(x[rows], *pick(extras, rows)), len(x), len(x))
        exact, survey = torch.cat(first), surveys[0]
        self.n_classes, live = exact.shape[1], unmasked(exact)
        is_large = survey.products >= min(LARGE_PRODUCTS, max(SOME_PRODUCTS, PRODUCTS_A_FEATURE * x[0].numel()))
        self._survey = survey
        if wanted is None:
            wanted = is_large and has_bfloat16(x.device)
        self._fast.prepare(survey, narrow=torch.bfloat16 if wanted else None)
        rounding = math.inf
        if wanted and survey.usable:
            with suppress(RuntimeError):  # a layer that cannot take this precision, or too little memory
                rounding = float((self._call(x, extras, True, True) - exact)[:, live].square().mean().sqrt())
        self.bfloat16 = rounding <= BFLOAT16_ERROR * float(exact[:, live].std(1).mean())
        self.noise = 4 * rounding if self.bfloat16 else 0.0
        fitting = _fitting_batch(x, survey.outputs, self.bfloat16)
        # A pass with no gradient keeps no activations, so it can take more rows. The caller's limit stands.
        self.batch_size, self._forward_batch = self.batch_size or fitting, self.batch_size or 2 * fitting
        self._prepared = True

    @torch.no_grad()
    def logits(self, x: Tensor, extras: Extras = ()) -> Tensor:
        """The model's own logits, [B, n]."""
        return self._passes(x, extras).mean(0)

    @torch.no_grad()
    def error_rate(self, x: Tensor, y: Tensor, extras: Extras = ()) -> Tensor:
        """The share of the model's own passes that get each example wrong, [B]. A NaN is wrong."""
        logits = self._passes(x, extras)
        return ((logits.argmax(2) != y) | logits.isnan().any(2)).float().mean(0)

    def read(
        self,
        x: Tensor,
        y: Tensor,
        target_class: Tensor,
        score: Score,
        *,
        gradient: bool,
        precise: Tensor | None = None,
        extras: Extras = (),
    ) -> Reading:
        """score(logits, y, target_class) at x, and its gradient if asked.

        Rows marked in `precise`, which is on the CPU, never use bfloat16.
        """
        self.prepare(x, extras)
        if gradient:
            self.gradient_calls += len(x) * self.gradient_samples
        else:
            self.forward_calls += len(x) * self.gradient_samples

        def read(chosen: Tensor | slice, bfloat16: bool) -> Reading:
            columns = pick((y, target_class, x, *extras), chosen)
            count, work = len(columns[0]), partial(self._read, score, gradient, bfloat16)
            size = even_size(count, self.batch_size if gradient else self._forward_batch)
            size = self._rounded(size) if gradient else size
            before = SEARCHING.set(True)
            try:
                return _joined(self._batchers[gradient].map(lambda rows: work(*pick(columns, rows)), count, size))
            finally:
                SEARCHING.reset(before)

        if not self.bfloat16 or precise is None or not precise.any():
            return read(slice(None), bool(self.bfloat16))
        rough = int((~precise).sum())
        if rough * self._survey.products <= PRODUCTS_A_CALL:  # too few to repay a pass of their own
            return read(slice(None), False)
        if precise[rough:].all():
            return _joined([read(slice(rough), True), read(slice(rough, None), False)])
        rows = send(precise.argsort(stable=True), x.device)
        value, suspect, grad = _joined([read(rows[:rough], True), read(rows[rough:], False)])
        order = rows.argsort()
        return Reading(value[order], suspect[order], None if grad is None else grad[order])

    def _rounded(self, count: int) -> int:
        """Gradient batches shrink at nearly every step, and each new size makes the libraries compile a kernel."""
        most = min(self.batch_size, self._batchers[True].most)
        grain = max(most // 32, 1)
        return count if count < grain else min(math.ceil(count / grain) * grain, most)

    def _read(
        self, score: Score, gradient: bool, bfloat16: bool, y: Tensor, target_class: Tensor, *inputs: Tensor
    ) -> Reading:
        count, passes = len(y), self.gradient_samples
        filler = self._rounded(count) - count if gradient else 0
        fast = gradient or bfloat16 or self._pays_without_gradient(count)
        x, *extras = (torch.cat([each, each[:filler]]) if filler else each for each in inputs)
        x = x.detach().requires_grad_(gradient)
        total: Reading | None = None
        for _ in range(passes):
            with torch.set_grad_enabled(gradient):
                logits = self._call(x, extras, fast, bfloat16)[:count]
                value = score(logits, y, target_class)
                grad = _input_gradient(value, x)[:count] if gradient else None
            value = value.detach()
            suspect = ~((value if score is lead else lead(logits.detach(), y, target_class)) < -self.noise * bfloat16)
            if total is not None:
                value, suspect = value + total.value, suspect & total.suspect
                grad = None if grad is None or total.gradient is None else grad + total.gradient
            total = Reading(value, suspect, grad)
        assert total is not None
        return total if passes == 1 else total._replace(value=total.value / passes)

    def _pays_without_gradient(self, count: int) -> bool:
        """Whether the fast form is the quicker in float32. Watching a model's calls has a price."""
        products = self._survey.products
        return bool(self._survey.norms) or (products >= LARGE_PRODUCTS and count * products >= PRODUCTS_A_CALL)

    def _passes(self, x: Tensor, extras: Extras) -> Tensor:
        self.prepare(x, extras)
        self.forward_calls += len(x) * self.gradient_samples

        def passes(rows: slice) -> Tensor:
            return torch.stack([self._call(x[rows], pick(extras, rows)) for _ in range(self.gradient_samples)])

        return torch.cat(self._batchers[False].map(passes, len(x), self.batch_size), 1)

    def _call(self, x: Tensor, extras: Extras, fast: bool = False, bfloat16: bool = False) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, bfloat16, cache_enabled=False):
            return (self._fast if fast else self.forward)(x, *extras)


def pick(tensors: Sequence[Tensor], rows: Tensor | slice) -> tuple[Tensor, ...]:
    """The same rows of each tensor."""
    if isinstance(rows, Tensor) and rows.dtype == torch.long:  # which is quicker than indexing
        return tuple(each.index_select(0, rows.to(each.device)) for each in tensors)
    return tuple(each[rows] for each in tensors)


def even_size(count: int, most: int) -> int:
    """The size that splits `count` into the fewest equal parts of at most `most`, so that none is nearly empty."""
    return math.ceil(count / math.ceil(count / most))


def _joined(parts: list[Reading]) -> Reading:
    if len(parts) == 1:
        return parts[0]
    values, suspects, gradients = zip(*parts, strict=True)
    return Reading(torch.cat(values), torch.cat(suspects), None if gradients[0] is None else torch.cat(gradients))


def _input_gradient(value: Tensor, x: Tensor) -> Tensor:
    """Finite, and zero where the model gives none, so that a search goes on and its successors take over."""
    gradient = torch.autograd.grad(value.sum(), x, allow_unused=True)[0] if value.requires_grad else None
    return torch.zeros_like(x) if gradient is None else gradient.nan_to_num(0, LARGEST_GRADIENT, -LARGEST_GRADIENT)


def _fitting_batch(x: Tensor, activations: int, bfloat16: bool) -> int:
    """A power of two whose activations and search state fit a CPU's last cache, or half of an accelerator's memory.

    `activations` counts the outputs of one example's convolutions and linear layers, and is 0 if none could be seen.
    """
    features = x[0].numel()
    if x.is_cpu:
        fitting = (12e6 if bfloat16 else 6e6) / (activations + 4 * features)
        return min(max(2 ** round(math.log2(fitting)), 32), 2048)
    # Norms, activation functions and gradients about quadruple those outputs. A search keeps two batches of runs.
    values = 4 * (activations or 64 * features) + 2 * (16 + STEPS_BETWEEN_WAITS) * features
    return min(max(2 ** math.floor(math.log2(memory_of(x.device) / 2 / (values * x.itemsize))), 2), 1024)
