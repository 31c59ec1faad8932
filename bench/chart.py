"""A bar chart as SVG. Its colours are legible on white and on black, so one file serves both themes."""

import math
from html import escape

_TEXT = "#768390"
_COLOURS = ("#2f81f7", "#9aa4af", "#d18616", "#3fa45b", "#b065d8")
_WIDTH, _LEFT, _RIGHT, _TOP = 640, 180, 50, 56
_BAR, _GAP = 11, 9


def draw(title: str, ratios: dict[str, dict[str, float]]) -> str:
    """Takes each series' ratio for each step. A dashed line marks a ratio of 1."""
    steps = list(next(iter(ratios.values())))
    unit = (_WIDTH - _LEFT - _RIGHT) / math.ceil(max(1, *(r for series in ratios.values() for r in series.values())))
    pitch = _BAR * len(ratios) + _GAP
    bottom = _TOP + pitch * len(steps)
    shapes = [_text(0, 16, title, 'font-size="14" font-weight="600"')]
    shapes += [
        _text(_LEFT - 8, _TOP + row * pitch + _BAR * len(ratios) / 2 + 4, step, 'text-anchor="end"')
        for row, step in enumerate(steps)
    ]
    key = _LEFT
    for place, (label, series) in enumerate(ratios.items()):
        colour = _COLOURS[place % len(_COLOURS)]
        shapes += [f'<circle cx="{key + 5}" cy="36" r="5" fill="{colour}"/>', _text(key + 15, 40, label)]
        key += 35 + 7 * len(label)
        for row, step in enumerate(steps):
            top, length = _TOP + row * pitch + place * _BAR, series[step] * unit
            shapes.append(f'<rect x="{_LEFT}" y="{top}" width="{length:.1f}" height="{_BAR - 1}" fill="{colour}"/>')
            shapes.append(_text(_LEFT + max(length, unit) + 4, top + 9, f"{series[step]:.1f}", 'font-size="10"'))
    shapes.append(f'<path d="M{_LEFT + unit:.1f} {_TOP - 4}V{bottom}" stroke="{_TEXT}" stroke-dasharray="3"/>')
    shapes.append(_text(_LEFT + unit, bottom + 13, "plain disk", 'text-anchor="middle"'))
    size = f'width="{_WIDTH}" height="{bottom + 20}" viewBox="0 0 {_WIDTH} {bottom + 20}"'
    style = f'font-family="system-ui, sans-serif" font-size="12" fill="{_TEXT}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {style}>'
    return "\n".join([opening, f"<title>{escape(title)}</title>", *shapes, "</svg>\n"])


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'
