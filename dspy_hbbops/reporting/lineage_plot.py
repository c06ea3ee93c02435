"""The plot of how the winner descends from the first pool."""

from collections import defaultdict

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dspy_hbbops.core.candidate import Candidate, format_candidate_label
from dspy_hbbops.core.prompt import Operator
from dspy_hbbops.reporting import figures
from dspy_hbbops.reporting.lineage import FIRST_POOL, PAIRED, Lineage
from dspy_hbbops.reporting.run_report import RunReport

OPERATOR_STYLES = {
    FIRST_POOL: ("o", figures.GRAY),
    Operator.REWRITTEN: ("o", figures.BLUE),
    Operator.RECOMBINED: ("s", figures.GREEN),
    PAIRED: ("^", figures.PURPLE),
}
OTHER_STYLE = ("D", "black")
MAX_JITTER = 0.25
MAX_LABELED_ANCESTORS = 12


def plot_lineage(report: RunReport) -> Figure:
    lineage = Lineage(report.state)
    scores = report.estimates.scores
    ancestors = [candidate for candidate in lineage.list_ancestors(report.winner) if candidate in scores]
    jitters = np.random.default_rng(0).uniform(-MAX_JITTER, MAX_JITTER, len(scores))
    points: dict[Candidate, tuple[float, float]] = {}
    points_by_operator = defaultdict(list)
    for (candidate, score), jitter in zip(scores.items(), jitters, strict=True):
        derivation = lineage.get_derivation(candidate)
        points[candidate] = (derivation.generation + (0 if candidate in ancestors else jitter), score)
        if derivation.operator != Operator.ORIGINAL:
            points_by_operator[derivation.operator].append(points[candidate])

    def list_plotted_parents(child: Candidate) -> list[Candidate]:
        """A parent that was never evaluated has no point, so its own parents stand for it."""
        parents = lineage.get_derivation(child).parents
        return [item for parent in parents for item in ([parent] if parent in points else list_plotted_parents(parent))]

    def list_edges(children: list[Candidate]) -> list[list[tuple[float, float]]]:
        return [[points[parent], points[child]] for child in children for parent in list_plotted_parents(child)]

    title = "Where each prompt came from, and the winner's ancestors"
    figure, [axes] = figures.create_figure(title, x_label="generation", y_label="estimated score")
    axes.add_collection(LineCollection(list_edges(list(scores)), colors=figures.GRAY, linewidths=0.5, alpha=0.4))
    axes.add_collection(LineCollection(list_edges(ancestors), colors=figures.ORANGE, linewidths=1.8))
    for operator, operator_points in sorted(points_by_operator.items()):
        marker, color = OPERATOR_STYLES.get(operator, OTHER_STYLE)
        axes.plot(*np.transpose(operator_points), marker, color=color, markersize=4, label=operator)
    if len(report.state.space.predictors) == 1:
        for candidate in ancestors[1 : MAX_LABELED_ANCESTORS + 1]:
            label = format_candidate_label(candidate)
            axes.annotate(label, points[candidate], xytext=(-4, 5), textcoords="offset points", ha="right", fontsize=8)
    for role, candidate in report.roles.items():
        if candidate in points:
            figures.mark_candidate(axes, role, candidate, [points[candidate]])
    axes.xaxis.set_major_locator(MaxNLocator(nbins=10, integer=True, min_n_ticks=1))
    axes.set_xlim(left=-2 * MAX_JITTER)
    return figures.add_legend(figure)
