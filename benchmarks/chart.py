"""Draws docs/speed.png from the first table of docs/performance.md: `python benchmarks/chart.py`."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def main() -> None:
    table = (DOCS / "performance.md").read_text("utf-8").partition("| Workload |")[2].partition("\n\n")[0]
    rows = [line.strip("|").replace(",", "").split("|") for line in table.splitlines()[2:]]
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    for column, label, colour in ((1, "qlora-kit", "tab:blue"), (2, "TRL", "darkgray")):
        places = [index + 0.4 * column - 0.6 for index in range(len(rows))]
        axes.bar_label(axes.barh(places, [int(row[column]) for row in rows], 0.4, label=label, color=colour), padding=3)
    axes.set_yticks(range(len(rows)), [row[0].partition(":")[0].strip() for row in rows])
    axes.set_xlabel("tokens a second, on two CPU cores")
    axes.invert_yaxis()
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
