"""Charts as inline SVG, so that a report needs no script and no other file."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from statistics import fmean
from typing import NamedTuple

from truetune.reporting.metrics import Points

COLOURS = 8  # the style sheets have this many `series-N` classes
_LEFT = 52
_RIGHT = 20
_TOP = 10
_BOTTOM = 24
_MOST_POINTS = 400
_MOST_DOTS = 40


@dataclass(frozen=True)
class _Axis:
    """Maps the values from `low` to `high` onto the pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def pixel(self, value: float) -> float:
        share = 0.5
        if self.high > self.low:
            share = (value - self.low) / (self.high - self.low)
        return round(self.start + (self.end - self.start) * share, 1)


def line_chart(title: str, series: Mapping[str, Points], width: int = 480, height: int = 220) -> str:
    """Draw named series as one figure, or return "" if no value is finite.

    A series takes its colour from its place in `series`, also where an earlier one is empty.
    """
    finite = {name: [(x, y) for x, y in points if math.isfinite(y)] for name, points in series.items()}
    drawn = {name: _averaged(points) for name, points in finite.items() if points}
    if not drawn:
        return ""
    steps = [x for points in drawn.values() for x, _ in points]
    values = [y for points in drawn.values() for _, y in points]
    value_ticks = ticks(min(values), max(values))
    across = _Axis(min(steps), max(steps), _LEFT, width - _RIGHT)
    up = _Axis(value_ticks[0], value_ticks[-1], height - _BOTTOM, _TOP)

    shapes = [*_value_labels(value_ticks, across, up), *_step_labels(across, height)]
    legend = ""
    for name, points in drawn.items():
        colour = f"series-{list(series).index(name) % COLOURS}"
        shapes.append(f'<g class="{colour}">{_line(points, across, up)}</g>')
        stride = _stride(finite[name])
        if stride > 1:
            legend += f'<span class="key {colour}">{escape(name)}, means of {stride} steps</span>'
        elif len(drawn) > 1:
            legend += f'<span class="key {colour}">{escape(name)}</span>'
    return (
        f"<figure><figcaption>{escape(title)}{legend}</figcaption>"
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)} by step">{"".join(shapes)}</svg>'
        "</figure>"
    )


class Dot(NamedTuple):
    """One point of a scatter chart."""

    x: float  # a value, or the index of a choice
    y: float
    series: str
    note: str  # shown when it is pointed at


def scatter_chart(title: str, dots: Sequence[Dot], choices: Sequence[str] = (), is_log: bool = False) -> str:
    """Draw at least one dot, over a range of values or over named `choices`."""
    width = 480
    height = 220
    scaled = math.log10 if is_log else float
    if choices:
        labels = {float(place): choice for place, choice in enumerate(choices)}
        across = _Axis(-0.5, len(choices) - 0.5, _LEFT, width - _RIGHT)
    else:
        places = [scaled(dot.x) for dot in dots]
        marks = ticks(min(places), max(places))
        labels = {mark: _label(float(f"{10**mark:.2g}") if is_log else mark) for mark in marks}
        across = _Axis(marks[0], marks[-1], _LEFT, width - _RIGHT)
    value_ticks = ticks(min(dot.y for dot in dots), max(dot.y for dot in dots))
    up = _Axis(value_ticks[0], value_ticks[-1], height - _BOTTOM, _TOP)

    shapes = _value_labels(value_ticks, across, up)
    for place, label in labels.items():
        shapes.append(f'<text x="{across.pixel(place)}" y="{height - 5}" text-anchor="middle">{escape(label)}</text>')
    colours = {name: f"series-{at % COLOURS}" for at, name in enumerate(dict.fromkeys(dot.series for dot in dots))}
    for dot in reversed(dots):
        shapes.append(
            f'<circle class="{colours[dot.series]}" cx="{across.pixel(scaled(dot.x))}" cy="{up.pixel(dot.y)}" r="4.5">'
            f"<title>{escape(dot.note)}: {dot.y:.5g}</title></circle>"
        )
    legend = "".join(f'<span class="key {colour}">{escape(name)}</span>' for name, colour in colours.items())
    return (
        f"<figure><figcaption>{escape(title)}{legend}</figcaption>"
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="by {escape(title)}">{"".join(shapes)}</svg>'
        "</figure>"
    )


def ticks(low: float, high: float) -> list[float]:
    """Return a few round numbers, evenly spaced, from at most `low` to at least `high`."""
    is_flat = high - low <= max(abs(low), abs(high)) * 1e-6 + 1e-300
    if is_flat:
        margin = abs(high) / 10 if abs(high) > 1e-290 else 1
        low -= margin
        high += margin
    rough = (high - low) / 5
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    return [float(f"{index * gap:.12g}") for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _value_labels(values: list[float], across: _Axis, up: _Axis) -> list[str]:
    return [
        f'<line x1="{across.start}" x2="{across.end}" y1="{up.pixel(value)}" y2="{up.pixel(value)}"/>'
        f'<text x="{across.start - 8}" y="{up.pixel(value) + 4:.1f}" text-anchor="end">{_label(value)}</text>'
        for value in values
    ]


def _step_labels(across: _Axis, height: int) -> list[str]:
    return [
        f'<text x="{across.pixel(step)}" y="{height - 5}" text-anchor="middle">{_label(step)}</text>'
        for step in ticks(across.low, across.high)
        if across.low <= step <= across.high and step.is_integer()
    ]


def _line(points: Points, across: _Axis, up: _Axis) -> str:
    corners = " ".join(f"{across.pixel(x)},{up.pixel(y)}" for x, y in points)
    line = f'<polyline points="{corners}"/>'
    if len(points) > _MOST_DOTS:
        return line
    return line + "".join(
        f'<circle cx="{across.pixel(x)}" cy="{up.pixel(y)}" r="2.5"><title>step {x:,.0f}: {y:.5g}</title></circle>'
        for x, y in points
    )


def _stride(points: Points) -> int:
    """Return how many neighbouring points are drawn as one."""
    return math.ceil(len(points) / _MOST_POINTS)


def _averaged(points: Points) -> Points:
    stride = _stride(points)
    groups = (points[start : start + stride] for start in range(0, len(points), stride))
    return [(group[-1][0], fmean(y for _, y in group)) for group in groups]


def _label(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < size * 1000:
            return f"{value / size:.5g}{suffix}"
    if 0 < abs(value) < 1e-3:
        mantissa, _, exponent = f"{value:.3e}".partition("e")
        return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"
    return f"{value:.5g}"
