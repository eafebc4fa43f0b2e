"""What the pictures in a report share: their look, in light and dark, and bytes that never vary."""

import io
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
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
}


def picture(draw: Callable[["Figure"], None], height: float) -> bytes:
    """An SVG. The background is opaque, so it is legible even where a browser takes the wrong theme."""
    import matplotlib.style  # slow, and most commands draw nothing
    from matplotlib.figure import Figure

    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure(figsize=(9, height), layout="constrained")
        draw(figure)
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return _for_browsers(image.getvalue().decode()).encode()


def _for_browsers(svg: str) -> str:
    dark = "".join(
        f'[style*="{part}: {light}"]{{{part}:{color}!important}}'
        for light, color in _DARK.items()
        for part in ("fill", "stroke")
    )
    font = "text{font-family:-apple-system,'Segoe UI','Noto Sans',Helvetica,Arial,sans-serif}"
    svg = re.sub(r"font-family: '[^\"]*?sans-serif;? ?", "", svg)
    svg = svg.replace("</style>", f"{font}@media (prefers-color-scheme:dark){{{dark}}}</style>", 1)
    return re.sub(r"\n +", "\n", svg)
