"""The layout and style that the plots share. They avoid pyplot, so they need no display and change no setting."""

import math
from collections.abc import Collection, Iterable
from typing import Any, TypeVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from numpy.typing import ArrayLike

from dspy_hbbops.core.candidate import Candidate, format_candidate_label
from dspy_hbbops.core.text import format_single_line

BLUE = "#0072b2"
ORANGE = "#e66100"
GREEN = "#009e73"
PURPLE = "#b05fa0"
GRAY = "#a0a0a0"
ROLE_STYLES: dict[str, dict[str, Any]] = {
    "winner": {"marker": "*", "markersize": 15, "markerfacecolor": ORANGE, "color": ORANGE},
    "original": {"marker": "o", "markersize": 8, "markerfacecolor": "white", "color": "black"},
    "cheapest": {"marker": "D", "markersize": 7, "markerfacecolor": GREEN, "color": "black"},
}
WIDTH_INCHES = 8.0
HEIGHT_INCHES = 4.2

T = TypeVar("T")


def create_figure(
    title: str, *, x_label: str, y_label: str, panel_count: int = 1, min_height: float = HEIGHT_INCHES
) -> tuple[Figure, list[Axes]]:
    """Margins are fixed, in inches, because a layout engine would draw everything twice."""
    height = max(min_height, 2.2 * panel_count + 0.8)
    top_margin = 0.7 if panel_count == 1 else 0.9
    figure = Figure(figsize=(WIDTH_INCHES, height))
    figure.subplots_adjust(left=0.1, right=0.96, bottom=0.6 / height, top=1 - top_margin / height, hspace=0.35)
    figure.text(0.015, 1 - 0.25 / height, title, weight="bold", fontsize=12)
    panels = [figure.add_subplot(panel_count, 1, index + 1, ylabel=y_label) for index in range(panel_count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.locator_params(nbins=6)
    panels[-1].set_xlabel(x_label)
    return figure, panels


def create_blank_figure(reason: str) -> Figure:
    figure = Figure(figsize=(WIDTH_INCHES, 1))
    figure.text(0.5, 0.5, reason, ha="center", va="center")
    return figure


def add_legend(figure: Figure) -> Figure:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    anchor = (0.005, 1 - 0.28 / figure.get_figheight())
    spacing: dict[str, Any] = {"ncols": 8, "columnspacing": 1.0, "handletextpad": 0.3, "handlelength": 1.5}
    figure.legend(handles, labels, loc="upper left", bbox_to_anchor=anchor, frameon=False, fontsize=9, **spacing)
    return figure


def mark_candidate(axes: Axes, role: str, candidate: Candidate, path: ArrayLike) -> None:
    """Draw a line through the points of `path`, with the role's marker on the last."""
    x_values, y_values = np.transpose(path)
    axes.plot(
        x_values,
        y_values,
        label=f"{role} {format_candidate_label(candidate)}" if len(candidate.prompt_indices) == 1 else role,
        linestyle="-" if len(x_values) > 1 else "",
        markeredgecolor="black",
        markeredgewidth=0.7,
        markevery=[-1],
        zorder=4,
        clip_on=False,
        **ROLE_STYLES[role],
    )


def downsample_items(items: Iterable[T], max_count: int) -> list[T]:
    all_items = list(items)
    return all_items[:: math.ceil(len(all_items) / max_count) or 1]


def format_drawable_text(text: str, secrets: Collection[str], max_length: int) -> str:
    """Return "" if the font lacks a character, which would draw a box and warn. The tables show any script."""
    line = format_single_line(text, secrets, max_length)
    font = get_font(findfont(FontProperties()))
    return line if all(font.get_char_index(ord(character)) for character in line) else ""
