"""Groups of labelled bars, as SVG."""

from html import escape

WIDTH, LEFT, RIGHT, LINE = 720, 110, 60, 19
COLOURS, GREY = {"Plait": "#3558c9", "tRPC-Agent": "#d08a2e"}, "#9aa1ad"


def bars(title, groups):
    """`groups` maps a heading to its bars, each a name and a ratio."""
    scale = (WIDTH - LEFT - RIGHT) / max(value for group in groups.values() for value in group.values())
    y, shapes = 28, [_text(16, 28, title, 'font-size="15" font-weight="bold"')]
    for heading, group in groups.items():
        y += LINE + 12
        shapes.append(_text(16, y, heading, 'font-weight="bold"'))
        for name, value in group.items():
            y, colour = y + LINE, COLOURS.get(name, GREY)
            shapes += [
                _text(LEFT - 8, y, name, 'text-anchor="end"'),
                f'<rect x="{LEFT}" y="{y - 12}" width="{value * scale:.0f}" height="15" fill="{colour}"/>',
                _text(round(LEFT + value * scale + 6), y, f"{value:.2f}×"),
            ]
    size = f'width="{WIDTH}" height="{y + LINE}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#222">'
    )
    return "\n".join([opening, f'<rect {size} fill="#fff"/>', *shapes, "</svg>", ""])


def _text(x, y, text, attributes=""):
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'
