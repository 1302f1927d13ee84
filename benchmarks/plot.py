"""Draws docs/performance.svg, with a panel for each comparison."""

import json
import os
from pathlib import Path
from xml.etree import ElementTree

PLOT = Path(__file__).parents[1] / "docs/performance.svg"
_DESCRIPTION = ".//{http://purl.org/dc/elements/1.1/}description"


def update(name: str, title: str, rates: dict[str, float]) -> None:
    """Replaces one panel. The file holds the figures of all, since each is measured by itself."""
    panels = json.loads(ElementTree.parse(PLOT).findtext(_DESCRIPTION) or "{}")
    title = f"Frames per second on {len(os.sched_getaffinity(0))} cores: {title}"
    panels[name] = [title, {side.replace("`", ""): round(rate) for side, rate in rates.items()}]
    _draw(dict(sorted(panels.items())))


def _draw(panels: dict[str, list]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    heights = [1 + len(rates) for _, rates in panels.values()]
    figure = Figure(figsize=(8, sum(heights) / 3), layout="constrained")
    parts = figure.subfigures(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for part, (title, rates) in zip(parts, panels.values(), strict=True):
        names = sorted(rates, key=rates.get)
        colours = [
            "#1f6feb" if n.startswith("dlimp") else "#d0d7de" if "Floor" in n else "#8c959f"
            for n in names
        ]
        axes = part.subplots()
        bars = axes.barh(names, [rates[name] for name in names], color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=4)
        part.suptitle(title, fontsize=11)
        axes.set_xticks([])
        axes.tick_params(length=0)
        axes.margins(x=0.1)
        axes.spines[:].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "dlimp"}):
        figure.savefig(PLOT, metadata={"Date": None, "Description": json.dumps(panels)})
