"""A report as figures."""

import itertools
from collections import defaultdict

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dspy_hbbops.core.candidate import Axis, AxisKind
from dspy_hbbops.reporting.estimates import Effect
from dspy_hbbops.reporting.figures import (
    BLUE,
    GRAY,
    GREEN,
    ORANGE,
    add_legend,
    create_blank_figure,
    create_figure,
    downsample_items,
    format_drawable_text,
    mark_candidate,
)
from dspy_hbbops.reporting.formatting import format_choice_label, format_demo_count
from dspy_hbbops.reporting.levels import group_steps_by_level
from dspy_hbbops.reporting.lineage_plot import plot_lineage
from dspy_hbbops.reporting.prompt_diff import compare_sentences
from dspy_hbbops.reporting.run_report import DEFAULT_MARGIN, RunReport

MAX_PREDICTORS = 4
MAX_TICKS = 12
MAX_LINES = 300
MAX_JITTER = 0.18
MAX_EFFECTS_PER_AXIS = 12
BEST_EFFECT_COUNT = 7
WORST_EFFECT_COUNT = 3
MAX_INSTRUCTION_LENGTH = 48
MAX_PREDICTOR_NAME_LENGTH = 16
# A mean of fewer examples is mostly noise, which would hide the curve.
MIN_PLOTTED_EXAMPLES = 10


def build_plots(report: RunReport) -> dict[str, Figure]:
    """Only a pool that grew has a lineage plot."""
    plotters = {
        "progress": _plot_progress,
        "fidelity_levels": _plot_fidelity_levels,
        "grid": _plot_grid,
        "effects": _plot_effects,
        "cost": _plot_cost,
    }
    if report.state.space.additions:
        plotters["lineage"] = plot_lineage
    if not report.evaluated_candidates:
        return {name: create_blank_figure("No prompt was scored.") for name in plotters}
    return {name: plot(report) for name, plot in plotters.items()}


def _plot_progress(report: RunReport) -> Figure:
    rungs = report.state.rungs
    if not rungs:
        return create_blank_figure("The journal holds no record of the best prompt over time.")
    figure, [axes] = create_figure("The best prompt so far", x_label="metric calls", y_label="score")
    if estimates := [(rung.metric_calls, rung.estimate) for rung in rungs if rung.estimate is not None]:
        axes.step(*np.transpose(estimates), where="post", color=BLUE, label="estimated")
    points = [(rung.metric_calls, rung.measured.mean, rung.measured.examples) for rung in rungs if rung.measured]
    # The last rung precedes the final choice, which can be another candidate.
    if measured := report.measured:
        points.append((rungs[-1].metric_calls, measured.mean, measured.examples))
    if points:
        reliable_points = [(calls, mean, count) for calls, mean, count in points if count >= MIN_PLOTTED_EXAMPLES]
        calls, means, counts = np.transpose(reliable_points or points)
        count_range = f"{counts.max():,.0f}"
        if counts.min() < counts.max():
            count_range = f"{counts.min():,.0f} (small dots) to {count_range}"
        sizes = 6 + 70 * counts / counts.max()
        axes.scatter(
            calls, means, s=sizes, c=ORANGE, linewidths=0, label=f"measured on {count_range} examples", zorder=3
        )
    original = report.state.space.original
    if original and (baseline := report.state.history.get_prefix_mean(original)):
        axes.axhline(baseline.mean, color=GRAY, linestyle="--", label=f"original, on {baseline.examples:,}")
    axes.set_xlim(left=0)
    return add_legend(figure)


def _plot_fidelity_levels(report: RunReport) -> Figure:
    state = report.state
    levels = group_steps_by_level(state.steps)
    if not levels:
        return create_blank_figure("No prompt reached a fidelity level.")
    x_label = "examples (prompts)"
    if any(state.history.get_prefix_length(step.candidate) < step.level for step in state.steps):
        x_label += "; the method selected the examples, so the means are biased"
    figure, [axes] = create_figure("Prompts at each fidelity level", x_label=x_label, y_label="measured mean")
    rng = np.random.default_rng(0)
    paths = defaultdict(list)
    points_by_promotion = defaultdict(list)
    for level_index, entries in enumerate(levels.values()):
        # On few examples most prompts tie, so their points are jittered.
        max_jitter = MAX_JITTER if len(entries) > 1 else 0
        for entry, jitter in zip(entries, rng.uniform(-max_jitter, max_jitter, len(entries)), strict=True):
            point = (level_index + jitter, entry.step.mean)
            points_by_promotion[entry.is_promoted].append(point)
            paths[entry.step.candidate].append(point)
    lines = downsample_items((path for path in paths.values() if len(path) > 1), MAX_LINES)
    axes.add_collection(LineCollection(lines, colors=BLUE, linewidths=0.6, alpha=min(0.5, 20 / (len(lines) + 1))))
    for is_promoted, label, color in ((False, "not promoted", GRAY), (True, "promoted", BLUE)):
        axes.plot(*np.reshape(points_by_promotion[is_promoted], (-1, 2)).T, "o", color=color, markersize=3, label=label)
    for role, candidate in report.roles.items():
        if candidate in paths:
            mark_candidate(axes, role, candidate, paths[candidate])
    tick_labels = [f"{level:,}\n({len(entries):,})" for level, entries in levels.items()]
    tick_indices = downsample_items(range(len(levels)), MAX_TICKS)
    axes.set_xticks(tick_indices, [tick_labels[index] for index in tick_indices])
    axes.set_xlim(-0.5, len(levels) - 0.5)
    figure.subplots_adjust(bottom=0.19)
    return add_legend(figure)


def _plot_grid(report: RunReport) -> Figure:
    predictor_count = len(report.state.space.predictors)
    scores = report.estimates.scores
    title = f"{'Best estimated' if predictor_count > 1 else 'Estimated'} score of each pair (white: no estimate)"
    panel_count = min(predictor_count, MAX_PREDICTORS)
    figure, panels = create_figure(title, x_label="demo set", y_label="instruction", panel_count=panel_count)
    color_scale = Normalize(min(scores.values()), max(scores.values()))
    for predictor_index, axes in enumerate(panels):
        _draw_grid_panel(axes, report, predictor_index, color_scale)
        if predictor_count > 1:
            axes.set_title(_get_predictor_label(report, predictor_index), loc="left", fontsize=9, parse_math=False)
    image = panels[0].images[0]
    figure.colorbar(image, ax=panels, fraction=0.08, pad=0.02, aspect=20 * panel_count, ticks=MaxNLocator(5))
    return add_legend(figure)


def _draw_grid_panel(axes: Axes, report: RunReport, predictor_index: int, color_scale: Normalize) -> None:
    scores = report.estimates.scores
    # In ascending order, so that each pair keeps the best of the candidates that contain it.
    ascending_candidates = sorted(scores, key=scores.__getitem__)
    pair_scores = {candidate.prompt_indices[predictor_index]: scores[candidate] for candidate in ascending_candidates}
    instruction_indices, rows = np.unique([pair.instruction_index for pair in pair_scores], return_inverse=True)
    demo_set_indices, columns = np.unique([pair.demo_set_index for pair in pair_scores], return_inverse=True)
    image = np.full((len(instruction_indices), len(demo_set_indices)), np.nan)
    image[rows, columns] = list(pair_scores.values())
    axes.imshow(image, cmap="viridis", norm=color_scale, aspect="auto", interpolation="nearest")
    for plot_axis, kind, choice_indices in (
        (axes.yaxis, AxisKind.INSTRUCTION, instruction_indices),
        (axes.xaxis, AxisKind.DEMO_SET, demo_set_indices),
    ):
        tick_indices = downsample_items(range(len(choice_indices)), MAX_TICKS)
        axis = Axis(predictor_index, kind)
        plot_axis.set_ticks(tick_indices, [format_choice_label(axis, choice_indices[index]) for index in tick_indices])
    for role, candidate in report.roles.items():
        if candidate in scores:
            pair = candidate.prompt_indices[predictor_index]
            column = demo_set_indices.searchsorted(pair.demo_set_index)
            row = instruction_indices.searchsorted(pair.instruction_index)
            mark_candidate(axes, role, candidate, [(column, row)])


def _plot_effects(report: RunReport) -> Figure:
    rows = _list_effect_rows(report)
    if not rows:
        return create_blank_figure("Only one prompt was scored, so there are no effects to compare.")
    figure, [axes] = create_figure(
        "Estimated effect of each part",
        x_label="against the average, with 95% interval",
        y_label="",
        min_height=1.3 + 0.19 * len(rows),
    )
    figure.subplots_adjust(left=0.45)
    intervals_by_winner = defaultdict(list)
    for row_index, (label, effect) in enumerate(rows):
        style = {"fontsize": 8.5, "weight": "normal" if effect else "bold", "va": "center", "parse_math": False}
        axes.text(-0.83, row_index, label, style, transform=axes.get_yaxis_transform())
        if effect:
            intervals_by_winner[_is_in_winner(report, effect)].append((row_index, effect.mean, effect.low, effect.high))
    for is_in_winner, label, color in ((True, "in the winner", ORANGE), (False, "others", BLUE)):
        row_indices, means, lows, highs = np.reshape(intervals_by_winner[is_in_winner], (-1, 4)).T
        axes.hlines(row_indices, lows, highs, colors=color)
        axes.plot(means, row_indices, "o", color=color, markersize=4, label=label)
    axes.axvline(0, color=GRAY, linewidth=0.8)
    axes.set(yticks=[], ylim=(len(rows) - 0.4, -0.6))
    return add_legend(figure)


def _list_effect_rows(report: RunReport) -> list[tuple[str, Effect | None]]:
    """Return for each axis a heading without an effect, and then its labeled effects."""
    predictors = report.state.space.predictors
    secrets = report.get_secrets()
    plotted_effects = (effect for effect in report.estimates.effects if effect.axis.predictor_index < MAX_PREDICTORS)
    rows: list[tuple[str, Effect | None]] = []
    for axis, group in itertools.groupby(plotted_effects, lambda effect: effect.axis):
        effects = list(group)
        choices = predictors[axis.predictor_index]
        prefix = f"{_get_predictor_label(report, axis.predictor_index)}: " if len(predictors) > 1 else ""
        heading = f"{prefix}{axis.kind}s"
        if len(effects) > MAX_EFFECTS_PER_AXIS:
            heading += f" (extremes of {len(effects):,})"
            middle = slice(BEST_EFFECT_COUNT, -WORST_EFFECT_COUNT)
            effects[middle] = [effect for effect in effects[middle] if _is_in_winner(report, effect)]
        rows.append((heading, None))
        for effect in effects:
            index = effect.choice_index
            if axis.kind is AxisKind.DEMO_SET:
                description = format_demo_count(choices, index)
            else:
                description = format_drawable_text(_get_new_text(report, effect), secrets, MAX_INSTRUCTION_LENGTH)
            rows.append((f"{format_choice_label(axis, index)}  {description}", effect))
    return rows


def _get_new_text(report: RunReport, effect: Effect) -> str:
    """Rewrites often start like their parents, so only their new sentences tell them apart."""
    instructions = report.state.space.predictors[effect.axis.predictor_index].instructions
    instruction = instructions[effect.choice_index]
    parent = report.state.space.get_origin(effect.axis, effect.choice_index).parent
    rows = compare_sentences(instructions[parent[effect.axis.axis_index]], instruction) if parent else []
    new_sentences = [sentence for sign, sentence in rows if sign == "+"]
    return f"+ {' '.join(new_sentences)}" if new_sentences else instruction


def _plot_cost(report: RunReport) -> Figure:
    if not report.has_token_counts:
        return create_blank_figure("The journal holds neither token counts nor the prompts' texts.")
    estimates = report.estimates
    tokens = estimates.tokens
    figure, [axes] = create_figure(
        "Score against cost, and the cheapest prompt probably within the margin",
        x_label="tokens per call" if tokens.is_measured else "prompt tokens per call, estimated from its length",
        y_label="estimated score",
    )
    points = {candidate: (tokens.means[candidate], score) for candidate, score in estimates.scores.items()}
    axes.plot(*np.transpose(list(points.values())), "o", color=BLUE, markersize=3, alpha=0.5)
    winner_score = estimates.scores[report.winner]
    axes.axhspan(winner_score - DEFAULT_MARGIN, winner_score, color=GREEN, alpha=0.15, label=f"margin {DEFAULT_MARGIN}")
    cheapest, _ = estimates.find_cheapest(DEFAULT_MARGIN)
    for role, candidate in {**report.roles, "cheapest": cheapest}.items():
        if candidate in points:
            mark_candidate(axes, role, candidate, [points[candidate]])
    return add_legend(figure)


def _is_in_winner(report: RunReport, effect: Effect) -> bool:
    return report.winner[effect.axis.axis_index] == effect.choice_index


def _get_predictor_label(report: RunReport, predictor_index: int) -> str:
    name = report.state.space.predictors[predictor_index].name
    label = format_drawable_text(name, report.get_secrets(), MAX_PREDICTOR_NAME_LENGTH)
    return label or f"predictor {predictor_index + 1}"
