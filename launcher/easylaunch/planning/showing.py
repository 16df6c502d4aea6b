"""Formats a plan as TOML: the chosen settings are a config layer, and everything else is a comment."""

from collections.abc import Iterable, Iterator

from easylaunch.config.render import toml_value
from easylaunch.hardware.topology import spans
from easylaunch.planning.plan import Plan
from easylaunch.reporting.figures import count, size

_PARTS = {
    "weights": "weights",
    "optimizer": "optimizer state",
    "gradients": "gradients",
    "activations": "activations",
    "loss": "loss",
    "buffers": "collectives, copies",
    "beside": "other models, copies",
    "cache": "cache",
}


def _between(bounds: list[float]) -> str:
    if bounds[-1] < 0.01:
        return "under 0.01"
    return " to ".join(f"{one:,.0f}" if one >= 100 else f"{one:.2g}" for one in bounds)


def _memory(plan: Plan) -> Iterator[str]:
    phases = {"at its peak": plan.update}
    if plan.generation:
        phases = {"in an update": plan.update, f"while it generates {plan.concurrent_replies} replies": plan.generation}
    for phase, estimate in phases.items():
        yield f"Each device {phase}, estimated"
        yield from (f"  {_PARTS[name]:<20}{size(one):>12}" for name, one in estimate._asdict().items() if one)
        yield f"  {'in all':<20}{size(estimate.peak):>12} of {size(plan.hardware.capacity)}"
    if plan.is_doubtful:
        yield "  That is too close to call."
    if plan.work.decoder is None:
        yield "  The activations of this type of model are a rough guess. --compile settles it."


def _compiled(plan: Plan) -> Iterator[str]:
    assert plan.compiled is not None
    yield f"By the compiler: a peak of {size(plan.peak_bytes)}"
    for kind, seen in plan.compiled.collectives.items():
        yield f"  {kind:<20}{seen['count']:>4} in the program, up to {size(seen['largest'])}"
    if remats := plan.compiled.involuntary_remats:
        yield f"  In {remats} places it gathers a whole array, which is slow. Try other mesh.rules, or another mesh."
    yield from (f"  It has ruled out {option.strategy}, at {size(peak)}." for option, peak in plan.rejected)


def _time(plan: Plan) -> Iterator[str]:
    seconds = plan.step_seconds(plan.choice)
    work = plan.work
    rates = " to ".join(count(work.batch_size * work.length / one) for one in reversed(seconds))
    yield "Time, an estimate from nominal rates"
    yield f"  {_between(seconds)} s a step, {rates} {'tokens' if work.length > 1 else 'rows'}/s"
    if work.generation:
        share = plan.choice.seconds.generation / plan.choice.seconds.total
        yield f"  {share:.0%} of that is generation. It takes every reply to be of full length, and rewards to be free."
    if work.decoder is None:
        yield "  That counts only the products with weights, so this type of model may take much longer."
    across = spans(plan.choice.strategy.mesh, plan.hardware.nodes)
    if across["tensor"] > 1:
        yield "  mesh.tensor spans nodes, which is slow. A larger train.batch_size leaves other meshes."
    if hours := plan.device_hours:
        wall = _between([one / plan.hardware.devices for one in hours])
        yield f"  {_between(hours)} accelerator hours for {plan.steps:,} steps, in {wall} hours"
    else:
        hours = [one * 1000 * plan.hardware.devices / 3600 for one in seconds]
        yield f"  {_between(hours)} accelerator hours for each 1,000 steps. Set train.steps for the total."


def _runners_up(plan: Plan) -> Iterator[str]:
    yield "Runners-up"
    for one in plan.runners_up:
        slower = one.seconds.total / plan.choice.seconds.total - 1
        yield f"  {one.strategy}: {size(one.memory.peak)}, {slower:.0%} slower"


def plan_text(plan: Plan) -> str:
    work, where = plan.work, plan.hardware
    trained = f" ({work.trained:,} train)" if work.trained < work.parameters else ""
    rows = f"{work.batch_size} rows"
    if work.length > 1:
        rows += f" × {work.length:,} tokens"
    verdict = f"It fits on {where}. The fastest" if plan.fits else f"It does not fit on {where}. The smallest"
    paragraphs: list[Iterable[str]] = [
        [f"{work.parameters:,} parameters{trained}, {rows}", f"{verdict} setting: {plan.choice.strategy}."],
        _memory(plan),
    ]
    if plan.compiled:
        paragraphs.append(_compiled(plan))
    if plan.fits:
        paragraphs.append(_time(plan))
        if plan.runners_up:
            paragraphs.append(_runners_up(plan))
    comments = "\n#\n".join("\n".join(f"# {line}" for line in paragraph) for paragraph in paragraphs)
    if not plan.fits:
        return comments
    tables = [
        "\n".join([f"[{section}]", *(f"{key} = {toml_value(value)}" for key, value in values.items())])
        for section, values in plan.choice.strategy.layer().items()
    ]
    return "\n\n".join([comments, *tables])


def refusal(plan: Plan) -> str:
    needs = f"{size(plan.peak_bytes)} of the {size(plan.hardware.capacity)} on each device"
    ways = "".join(f"\n  {remedy}" for remedy in plan.remedies)
    advice = f"Any of these would fit:{ways}" if ways else "No one change is enough: use a smaller model."
    if plan.is_doubtful:
        return f"The run may not fit on {plan.hardware}: it needs about {needs}. --compile settles it. {advice}"
    return f"The run does not fit on {plan.hardware}: at the least it needs about {needs}. {advice}"
