"""Writes the measured rates into the speed page, as tables and a chart."""

import re
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parent.parent / "docs"
Result = dict[str, Any]  # name, unit, ours and peers; the last two map labels to rates


def _number(rate: float) -> str:
    return f"{float(f'{rate:.3g}'):,.0f}" if rate >= 100 else f"{rate:.3g}"


def _cell(rates: dict[str, float], fastest_peer: float | None = None) -> str:
    def ratio(rate: float) -> str:
        return f" (**{rate / fastest_peer:,.1f}x**)" if fastest_peer else ""

    return "<br>".join(f"{label} {_number(rate)}{ratio(rate)}" for label, rate in rates.items())


def table(results: list[Result]) -> str:
    rows = ["| Case | Unit | Ours (times the fastest peer) | Peers |", "|---|---|---|---|"]
    for result in results:
        ours = _cell(result["ours"], max(result["peers"].values(), default=None))
        rows.append(f"| {result['name']} | {result['unit']} | {ours} | {_cell(result['peers'])} |")
    return "\n".join(rows)


def write_section(suite: str, content: str) -> None:
    """Replace what stands between the suite's two markers, or add a section for it."""
    page, marker = DOCS / "explanation" / "speed.md", f"<!-- {suite} -->"
    text = page.read_text()
    if marker not in text:
        text += f"\n## {suite.replace('_', '-').capitalize()}\n\n{marker}\n{marker}\n"
    page.write_text(re.sub(f"{marker}.*{marker}", lambda _: f"{marker}\n{content}\n{marker}", text, flags=re.S))


def draw_training_chart(results: list[Result]) -> None:
    from matplotlib.figure import Figure

    results = [result for result in results if result["unit"] == "steps/s" and result["peers"]]
    figure = Figure(figsize=(7, 1.35 * len(results)), layout="constrained")
    for axes, result in zip(figure.subplots(len(results)), results, strict=True):
        ours = result["ours"]
        rates = ours | result["peers"]
        bars = axes.barh(list(rates), list(rates.values()), color=["#2a6fb0"] * len(ours) + ["#a8a8a8"] * 2)
        axes.bar_label(bars, [_number(rate) for rate in rates.values()], padding=3, fontsize=9)
        axes.set_title(result["name"], loc="left", fontsize=10)
        axes.set(xticks=[], xlim=(0, 1.12 * max(rates.values())))
        axes.tick_params(labelsize=9, length=0)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Training steps a second on one core (sb3_lab in blue)")
    (DOCS / "images").mkdir(exist_ok=True)
    figure.savefig(DOCS / "images" / "speed.png", dpi=110)
