"""Line charts as inline SVG, so that a report needs no script and no other file."""

import math
from collections.abc import Callable, Mapping, Sequence
from html import escape
from statistics import fmean

Points = Sequence[tuple[float, float]]

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 20, 10, 24
_MOST_POINTS = 400
_MOST_DOTS = 40


def line_chart(title: str, series: Mapping[str, Points], width: int = 480, height: int = 220) -> str:
    """A figure of named (step, value) series. Empty if no value is finite."""
    finite = {name: [(x, y) for x, y in points if math.isfinite(y)] for name, points in series.items()}
    drawn = {name: _thinned(points) for name, points in finite.items() if points}
    if not drawn:
        return ""
    xs, ys = zip(*(point for points in drawn.values() for point in points), strict=True)
    y_ticks = ticks(min(ys), max(ys))
    to_x, to_y = (
        _scale(min(xs), max(xs), _LEFT, width - _RIGHT),
        _scale(y_ticks[0], y_ticks[-1], height - _BOTTOM, _TOP),
    )
    parts = [
        f'<line x1="{_LEFT}" x2="{width - _RIGHT}" y1="{to_y(y)}" y2="{to_y(y)}"/>'
        f'<text x="{_LEFT - 8}" y="{to_y(y) + 4:.1f}" text-anchor="end">{_label(y)}</text>'
        for y in y_ticks
    ]
    parts += [
        f'<text x="{to_x(x)}" y="{height - 5}" text-anchor="middle">{_label(x)}</text>'
        for x in ticks(min(xs), max(xs))
        if min(xs) <= x <= max(xs) and x == int(x)
    ]
    legend = ""
    for index, (name, points) in enumerate(drawn.items()):
        parts.append(f'<g class="series-{index % 4}">{_line(points, to_x, to_y)}</g>')
        averaged = f", means of {_stride(finite[name])} steps" if len(points) < len(finite[name]) else ""
        if averaged or len(drawn) > 1:
            legend += f'<span class="key series-{index % 4}">{escape(name)}{averaged}</span>'
    return (
        f"<figure><figcaption>{escape(title)}{legend}</figcaption>"
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)} by step">{"".join(parts)}</svg>'
        "</figure>"
    )


def ticks(low: float, high: float) -> list[float]:
    """A few round numbers, evenly spaced, from at most `low` to at least `high`."""
    if high - low <= max(abs(low), abs(high)) * 1e-6 + 1e-300:
        margin = abs(high) / 10 if abs(high) > 1e-290 else 1
        low, high = low - margin, high + margin
    rough = (high - low) / 5
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    return [float(f"{index * gap:.12g}") for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _line(points: Points, to_x: Callable[[float], float], to_y: Callable[[float], float]) -> str:
    line = f'<polyline points="{" ".join(f"{to_x(x)},{to_y(y)}" for x, y in points)}"/>'
    dots = points if len(points) <= _MOST_DOTS else ()
    return line + "".join(
        f'<circle cx="{to_x(x)}" cy="{to_y(y)}" r="2.5"><title>step {x:,.0f}: {y:.5g}</title></circle>' for x, y in dots
    )


def _stride(points: Points) -> int:
    return math.ceil(len(points) / _MOST_POINTS)


def _thinned(points: Points) -> Points:
    stride = _stride(points)
    groups = (points[start : start + stride] for start in range(0, len(points), stride))
    return [(group[-1][0], fmean(y for _, y in group)) for group in groups]


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(start + (end - start) * ((value - low) / (high - low) if high > low else 0.5), 1)


def _label(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < size * 1000:
            return f"{value / size:.5g}{suffix}"
    if 0 < abs(value) < 1e-3:
        mantissa, _, exponent = f"{value:.3e}".partition("e")
        return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"
    return f"{value:.5g}"
