"""`evaluate`: stream the examples past the attacks, keeping every verdict safe on the way."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from typing import Any

import torch

from ironmargin.attacks.own import Attack
from ironmargin.attacks.probe import EXAMPLES, Probe, check_labels, probe_model
from ironmargin.attacks.suites import Suite, black_box_suite, cell_stage, suite
from ironmargin.attacks.target import Target
from ironmargin.attacks.verifier import Verifier
from ironmargin.errors import InputError, check_choice
from ironmargin.evaluation import reference
from ironmargin.evaluation.attacker import Attacker
from ironmargin.evaluation.black_box import from_estimator, from_function, is_black_box, thresholds_of
from ironmargin.evaluation.config import PROTOCOLS, parse_radii
from ironmargin.evaluation.diagnostics import diagnose, notes_on
from ironmargin.evaluation.result import Evaluation
from ironmargin.evaluation.schedule import Meter, schedule
from ironmargin.evaluation.surrogate import with_gradients_of
from ironmargin.evaluation.verdicts import AdversarialInputs, Verdicts
from ironmargin.models.black_box import Estimator
from ironmargin.runs.journal import PLAN_VERSION, Plan
from ironmargin.runs.runner import Runner
from ironmargin.runtime.batch import Batch
from ironmargin.runtime.borrow import borrowed, seeded
from ironmargin.runtime.devices import describe_hardware
from ironmargin.runtime.fingerprints import as_json
from ironmargin.runtime.guards import Model
from ironmargin.runtime.world import World
from ironmargin.settings import check_count
from ironmargin.threats import Threat

_EARLIER_FAST = (
    "This folder holds verdicts from an earlier version of the fast protocol, which searched less widely. "
    "For today's figure, evaluate into a new folder."
)
_QUERIES_ALONE = (
    "The model gives no gradient and was searched by queries alone, so the robust accuracy may be much too high. "
    "Name a differentiable model like it as the surrogate (--surrogate, or surrogate= in Python)."
)


def evaluate(
    model: Model,
    data: Any,
    threat: Threat,
    *,
    protocol: str = "fast",
    attacks: Sequence[Attack] = (),
    surrogate: Model | None = None,
    seed: int = 0,
    out: str | PathLike[str] | None = None,
    radii: Sequence[float | str] | None = None,
    class_names: Sequence[str] | None = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
    world: World | None = None,
) -> Evaluation:
    """Measure the share of examples that are classified correctly and that no attack can break.

    Args:
        model: Maps a batch to logits. It runs in eval mode, and is handed back as it came. It may also be an
            estimator with `predict_proba`, or a function of NumPy arrays, which are searched without gradients.
        data: `(x, y)` with x of shape [N, ...], a Dataset or a DataLoader. It is read once, a chunk at a time. With
            `(x, mask, y)` the model is called as `model(x, mask)`, and only x is perturbed.
        threat: The inputs that an attacker may choose from, such as `im.Linf(8 / 255)`.
        protocol: "fast", "autoattack", "pgd40", "reference", or "none" for your own attacks alone.
        attacks: Your own attacks, each a function (model, x, y, threat) → x_adv. They get what the protocol leaves.
        surrogate: A model whose gradients guide the search. Every verdict is still `model`'s.
        seed: The source of all randomness.
        out: A folder to save progress in. The same call resumes from it.
        radii: Other sizes of the threat to measure at.
        class_names: A name for each output.
        batch_size: Examples in a call of the model. By default it follows from the model's size.
        device: Where to run. The default is the model's own device.
        progress: Whether to show a progress bar.
        world: For ironmargin's own commands, which share the work between processes.

    Returns:
        An `Evaluation`. Read its `warnings` before you quote it.

    Example:
        >>> x, y = torch.tensor([[0.9, 0.1], [0.55, 0.45]]), torch.tensor([0, 0])
        >>> evaluate(torch.nn.Identity(), (x, y), im.Linf(0.1), progress=False).robust.tolist()
        [True, False]
    """
    check_choice("protocol", protocol, PROTOCOLS)
    model, data = from_estimator(model, data)
    if not callable(model) or not isinstance(threat, Threat):
        raise InputError("Call evaluate(model, data, threat) with a module and a threat such as im.Linf(8 / 255).")
    if surrogate is not None and not callable(surrogate):
        raise InputError(f"The surrogate must be a module or a function, not a {type(surrogate).__name__}.")
    attacks = list(attacks) if isinstance(attacks, list | tuple) else [attacks]  # type: ignore[list-item]
    if protocol == "none" and not attacks:
        raise InputError('The protocol "none" attacks nothing. Give an attack of your own, or choose fast.')
    if batch_size is not None:
        check_count("batch_size", batch_size)
    other_radii = () if radii is None else parse_radii(radii)
    for radius in other_radii:
        threat.with_eps(radius).check_radius()

    with ExitStack() as stack:
        runner = stack.enter_context(
            Runner.open(
                model, data, kind="evaluation", out=out, seed=seed, device=device, progress=progress, world=world
            )
        )
        # The folder knows a surrogate and attacks as they were given, before any call has changed their state.
        own_code = {"surrogate": as_json(surrogate), "attacks": as_json(attacks) or None} if runner.journal else {}
        model = from_function(model, first := runner.first_examples())
        is_blind = is_black_box(model) and surrogate is None and protocol != "none" and threat.can_project
        forward = stack.enter_context(borrowed(model, runner.device))
        if surrogate is not None:
            forward = with_gradients_of(stack.enter_context(borrowed(surrogate, runner.device)), forward)
        meter = Meter(forward, runner.bar)

        # Whatever cannot work is refused here, before anything is saved.
        threat.check(first.x)
        verifier = Verifier(meter, batch_size or EXAMPLES)
        with seeded(runner.device, runner.seed) as generator:
            _check_membership(threat, first, generator)
            uses_gradients = protocol != "none" and threat.can_project and not is_blind
            probe = runner.world.broadcast(probe_model(verifier, first, threat, uses_gradients=uses_gradients))
            thresholds = thresholds_of(model)
            if is_blind:
                plan = black_box_suite(protocol, threat, first.x, thresholds)
            else:
                plan = _suite(protocol, threat, runner.seed, probe, first)
                if uses_gradients and thresholds is not None and protocol == "fast":  # trees with a surrogate
                    plan = replace(plan, stages=(*plan.stages, cell_stage(thresholds)))
            plan = plan.followed_by(attacks)
            target = Target(
                meter,
                batch_size=batch_size or (reference.BATCH_SIZE if protocol == "reference" else None),
                bfloat16=False if protocol == "reference" or surrogate is not None else None,
                gradient_samples=plan.gradient_samples,
                model=model,
            )
            target.prepare(first.x[: verifier.batch_size], first[: verifier.batch_size].extras)
        meter.take_calls()  # the probe is not counted, since every resume repeats it
        verifier.batch_size, verifier.passes = target.batch_size, plan.gradient_samples
        own_names = model.labels if isinstance(model, Estimator) else None
        names = _names(own_names if class_names is None else class_names, probe.n_classes)

        settings = {"threat": threat.to_dict(), "radii": other_radii, "protocol": protocol, **own_code}
        begun = runner.begin(settings | {"budget": plan.budget, "signature": probe.signature}, upgrade=_upgraded)
        attacker = Attacker(runner, verifier, target, threat, schedule(plan, threat.eps, other_radii), meter)
        attacker.checks_gradients = uses_gradients
        attacker.compares_gradients = uses_gradients and surrogate is None and not probe.is_random
        verdicts, adversarial, costs = _attack_all(attacker, probe.n_classes)

        result = Evaluation.of(verdicts, adversarial, threat, protocol, runner.seed, plan.budget, names, other_radii)
        result.notes.extend([*plan.notes, *notes_on(verdicts, plan, surrogate is not None), *runner.examples.notes])
        if protocol == "fast" and begun["budget"] != as_json(plan.budget):
            result["budget"] = begun["budget"]
            result.notes.append(_EARLIER_FAST)
        for diagnostic in diagnose(probe, verdicts, plan, protocol, threat):
            result.warn(*diagnostic)
        if is_blind and thresholds is None:
            result.warn("no-gradient", _QUERIES_ALONE)
        result |= {
            "calls": {"forward": int(costs[0]), "gradient": int(costs[1])},
            "seconds": round(float(costs[2]), 3),
            "passes": plan.gradient_samples,
            "search": {"batch_size": target.batch_size, "bfloat16": bool(target.bfloat16)},
            "hardware": describe_hardware(runner.device),
            "processes": runner.world.size,
        }
        runner.finish(result)
        return result


def _attack_all(attacker: Attacker, n_classes: int) -> tuple[Verdicts, AdversarialInputs, torch.Tensor]:
    runner, parts, adversarial = attacker.runner, [], AdversarialInputs()
    costs = torch.zeros(3, dtype=torch.float64)
    for chunk in runner.chunks():
        attacker.threat.check(chunk.batch.x)
        check_labels(chunk.batch.y, n_classes)
        progress = attacker.settle(chunk)
        is_saved = runner.journal is not None and runner.world.is_writer
        adversarial.add(progress, runner.journal.file(chunk.start) if runner.journal and is_saved else None)
        parts.append(progress.verdicts)
        costs += progress.costs
    return Verdicts.joined(parts), adversarial, costs


def _check_membership(threat: Threat, batch: Batch, generator: torch.Generator) -> None:
    """A test of membership that rejected the threat's own points would make any model look robust."""
    name, points = type(threat).__name__, threat.sample(batch.x.clone(), generator=generator)
    if not isinstance(points, torch.Tensor) or points.shape != batch.x.shape:
        raise InputError(f"{name}.sample must return a tensor of its input's shape, {list(batch.x.shape)}.")
    inside = threat.contains(batch.x, points)
    if not isinstance(inside, torch.Tensor) or inside.dtype != torch.bool or inside.shape != batch.y.shape:
        raise InputError(f"{name}.contains must return one bool for each example, as a tensor of shape [{len(batch)}].")
    if not threat.is_ball and not inside.all():
        raise InputError(
            f"{name}.contains rejects points that {name}.sample made, so no attack could count. Make the two agree, "
            "and allow for rounding, as torch.isclose does."
        )


def _suite(protocol: str, threat: Threat, seed: int, probe: Probe, first: Batch) -> Suite:
    if protocol != "reference":
        return suite(protocol, threat, n_classes=probe.n_classes, random_model=probe.is_random)
    if first.extras:
        raise InputError("The reference protocol cannot give a model further inputs. Use the autoattack protocol.")
    reference.check_reference(threat, n_classes=probe.n_classes, input_shape=first.x.shape[1:])
    return reference.reference_suite(threat, seed=seed, random_model=probe.is_random)


def _upgraded(saved: Plan, plan: Plan) -> Plan:
    """A saved plan in today's terms. The budget of `fast` may change between versions, while its stages stay."""
    if saved["protocol"] == "fast" and list(saved["budget"]) == list(plan["budget"]):
        saved = saved | {"budget": plan["budget"]}
    if saved["format_version"] != 1:
        return saved
    code = {"code": plan["threat"]["code"]} if "code" in plan["threat"] else {}
    signature = [0.0 if now == 0 else then for then, now in zip(saved["signature"], plan["signature"], strict=False)]
    unrecorded = {key: plan[key] for key in ("kind", "normalisation")}
    return (
        saved | unrecorded | {"format_version": PLAN_VERSION, "threat": saved["threat"] | code, "signature": signature}
    )


def _names(given: Sequence[str] | None, n_classes: int) -> list[str]:
    """A name for each output. Data may lack a model's last classes, which then go by their numbers."""
    names = [] if given is None else [str(name) for name in given]
    if len(names) > n_classes:
        raise InputError(f"There are {len(names)} class names, but the model scores {n_classes} classes.")
    return names + [str(label) for label in range(len(names), n_classes)]
