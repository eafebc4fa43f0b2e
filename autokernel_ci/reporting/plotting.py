"""The one chart renderer: Matplotlib to SVG, as a report's file or as part of the dashboard's page.

Charts have a light and a dark theme, and the same data always gives the same bytes.
"""

import io
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING
from xml.etree import ElementTree

from autokernel_ci.reporting.markdown import one_line

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PAPER, INK, MUTED, GRID, EDGE = "#ffffff", "#1f2328", "#59636e", "#e6e9ed", "#d1d9e0"
ORIGINAL, KERNEL, CEILING, FAILED = "#818b98", "#0969da", "#bc4c00", "#cf222e"

_DARK = {
    PAPER: "#0d1117",
    INK: "#f0f6fc",
    MUTED: "#9198a1",
    GRID: "#21262d",
    EDGE: "#3d444d",
    KERNEL: "#4493f8",
    CEILING: "#f0883e",
    FAILED: "#f85149",
}
_STYLE = {
    "svg.hashsalt": "autokernel-ci",  # element ids are random without it
    "svg.fonttype": "none",  # text as text, not as outlines
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.12,
    "font.size": 10,
    "text.color": INK,
    "text.parse_math": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.edgecolor": EDGE,
    "axes.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "grid.color": GRID,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    **{f"{axis}tick.major.{name}": size for axis in "xy" for name, size in (("size", 0), ("pad", 5))},
}
# Matplotlib writes each colour into a `style` attribute, so the dark theme selects by that.
DARK_THEME_CSS = "@media (prefers-color-scheme:dark){%s}" % "".join(  # noqa: UP031
    f'[style*="{part}: {light}"]{{{part}:{dark}!important}}'
    for light, dark in _DARK.items()
    for part in ("fill", "stroke")
)
_FONT_CSS = "text{font-family:-apple-system,'Segoe UI','Noto Sans',Helvetica,Arial,sans-serif}"
_PIXELS_PER_INCH = 84  # on the page, which makes 10-point text about 12 pixels high


def picture(draw: Callable[["Figure"], None], height: float) -> bytes:
    """An SVG file. Its background is opaque, so it is legible even where a browser takes the wrong theme."""
    svg = _render(draw, 9, height)
    return svg.replace("</style>", f"{_FONT_CSS}{DARK_THEME_CSS}</style>", 1).encode()


def inline_chart(draw: Callable[["Axes"], None], description: str, width: int, height: int) -> str:
    """An `<svg>` element of about this many pixels. The page must hold DARK_THEME_CSS."""
    svg = _render(lambda figure: draw(figure.subplots()), width / _PIXELS_PER_INCH, height / _PIXELS_PER_INCH)
    root = ElementTree.fromstring(svg)
    for element in root.iter():  # HTML has no namespaces
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}
    for element in list(root.iter()):
        element[:] = [child for child in element if child.tag not in ("style", "clipPath", "metadata")]
        element.attrib.pop("clip-path", None)  # every chart's limits hold all of its data
        if element.tag == "g":
            element.attrib.pop("id", None)  # each chart would repeat the same ones
        elif element.tag == "a":
            _link_to_tooltip(element)
    size = f"min-width: {min(width, max(280, 2 * width // 3))}px; max-width: {5 * width // 4}px"
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": description, "style": size}
    return ElementTree.tostring(root, encoding="unicode")  # ElementTree escapes all text


def add_tooltips(axes: "Axes", points: Sequence[tuple[float, float]], texts: Sequence[str]) -> None:
    """In an `inline_chart`, shows each text while the pointer is near its point.

    Matplotlib has no tooltips, but it can wrap a marker in a link. The text travels as the link's address.
    """
    if points:
        x, y = zip(*points, strict=True)
        axes.scatter(x, y, s=160, zorder=9, clip_on=False).set_urls([one_line(text) for text in texts])


def positive(*values: float | None) -> bool:
    """Whether all of these can be divided by, and placed on any axis."""
    return all(value is not None and 1e-30 < value < 1e30 for value in values)


def _link_to_tooltip(link: ElementTree.Element) -> None:
    for part in link.iter():
        part.attrib.pop("style", None)
    ElementTree.SubElement(link, "title").text = link.attrib["href"]
    link.tag, link.attrib = "g", {"class": "tip"}


def _render(draw: Callable[["Figure"], None], width: float, height: float) -> str:
    import matplotlib.style  # slow, and most commands draw nothing
    from matplotlib.figure import Figure

    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure(figsize=(width, height), layout="constrained")
        draw(figure)
        image = io.StringIO()
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    svg = re.sub(r"font-family: '[^\"]*?sans-serif;? ?", "", image.getvalue())
    return re.sub(r"\n +", "\n", svg)
