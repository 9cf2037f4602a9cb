"""Speed ratios as an SVG bar chart."""

from __future__ import annotations

import math
from html import escape

COLOURS = {"quantised": "#3b7dd8", "float": "#e08a1e"}
WIDTH, LEFT, RIGHT, TOP, ROW = 760, 230, 700, 58, 18


def bar_chart(title: str, bars: list[tuple[str, float, str]]) -> str:
    """A chart in SVG.

    Each bar is a name, a ratio and a key of `COLOURS`. The scale is logarithmic, so bars start from a tie.
    """
    bars = sorted(bars, key=lambda bar: (bar[2], bar[1]), reverse=True)
    powers = [math.log2(ratio) for _, ratio, _ in bars]
    low, high = math.floor(min([-0.5, *powers])), math.ceil(max([1, *powers]))
    bottom = TOP + ROW * len(bars)

    def x(power: float) -> float:
        return round(LEFT + (power - low) / (high - low) * (RIGHT - LEFT), 1)

    parts = [_text(12, 22, title, 'font-size="15" font-weight="bold"')]
    parts += [_text(12 + 90 * i, 42, f"\u25a0 {kind}", f'fill="{COLOURS[kind]}"') for i, kind in enumerate(COLOURS)]
    for power in range(low, high + 1):
        parts.append(f'<path d="M{x(power)} {TOP - 4}V{bottom}" stroke="{"#dde2ea" if power else "#1c2330"}"/>')
        parts.append(_text(x(power), bottom + 16, f"{2.0**power:g}x", 'text-anchor="middle"'))
    for row, ((name, ratio, kind), power) in enumerate(zip(bars, powers)):
        y = TOP + ROW * row
        parts.append(_text(LEFT - 10, y + 11, name, 'text-anchor="end"'))
        parts.append(f'<path d="M{x(0)} {y}H{x(power)}v{ROW - 4}H{x(0)}z" fill="{COLOURS[kind]}"/>')
        parts.append(_text(x(max(power, 0)) + 5, y + 11, f"{ratio:.2f}x"))
    head = f'viewBox="0 0 {WIDTH} {bottom + 28}" font-family="sans-serif" font-size="12" fill="#1c2330"'
    ground = '<rect width="100%" height="100%" fill="#fff"/>'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {head}>', ground, *parts, "</svg>\n"])


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(text)}</text>'
