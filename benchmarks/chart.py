"""Draws docs/speed.svg from the tables of docs/performance.md. It needs `pip install matplotlib`."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {"headrace": "#0b6e99", "FreeToken": "#e39b2d", "llama.cpp": "#8a8a8a"}


def table(heading: str) -> list[list[str]]:
    """The first under a heading, with its head row."""
    section = (DOCS / "performance.md").read_text().split(f"\n## {heading}\n")[1]
    lines = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].splitlines()
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if "---" not in line]


def draw(axes: plt.Axes, title: str, labels: list[str], cells: dict[str, list[str]]) -> None:
    for index, (engine, colour) in enumerate(COLOURS.items()):
        speeds = [int(re.sub(r"\D", "", cell)) for cell in cells[engine]]
        places = [place + 0.29 * (index - 1) for place in range(len(labels))]
        axes.bar_label(axes.bar(places, speeds, 0.29, color=colour, label=engine), fmt="{:,.0f}", fontsize=8)
    axes.set(title=title, xticks=range(len(labels)), xticklabels=labels, yticks=[])
    axes.spines[["top", "left", "right"]].set_visible(False)


def main() -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "headrace"}
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), width_ratios=(3, 2), layout="constrained")
    head, *rows = table("Prompts")
    draw(left, "Prompts at 12 GiB, by length", head[2:], {row[1]: row[2:] for row in rows if row[0] == "12 GiB"})
    (_, *labels), *columns = zip(*table("Decode"), strict=True)
    draw(right, "Decode without drafts", labels, {name: cells for name, *cells in columns})
    left.legend(frameon=False)
    figure.supxlabel("Tokens per second, on the Flash-Next stand-in and an H100", fontsize=10)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
