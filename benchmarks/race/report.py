"""A race's results, as a Markdown table and as a plot."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[2] / "docs"
COLOURS = {"shardline": ["#2563eb"], "llama.cpp": ["#9ca3af", "#6b7280"], "OpenVINO": ["#d6b370"]}


@dataclass
class Heat:
    """Servers that took turns. The first is the one being judged."""

    title: str
    against_peers: bool
    speeds: dict[str, dict[str, float]] = field(default_factory=dict)
    """Median tokens per second, by workload and server."""
    bounds: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def servers(self) -> list[str]:
        return list(next(iter(self.speeds.values()), {}))

    def ratio(self, work: str) -> float:
        first, *others = self.speeds[work].values()
        return first / max(others, default=first)

    def header(self) -> str:
        ratios = (
            ["Ratio to the best other"] if self.against_peers else [f"Ratio to {name}" for name in self.servers[1:]]
        )
        columns = [*self.servers, *ratios, *(["Share of limit"] if self.bounds else [])]
        return f"| {self.title}, tokens/s | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}"

    def row(self, work: str) -> str:
        first, *others = speeds = self.speeds[work].values()
        cells = [f"{speed:.1f}" for speed in speeds]
        if self.against_peers:
            cells.append(f"**{self.ratio(work):.2f}x**")
        else:
            cells += [f"{first / other:.2f}x" for other in others]
        if self.bounds:
            cells.append(f"{first / self.bounds[work]:.0%}" if work in self.bounds else "")
        return f"| `{work}` | {' | '.join(cells)} |"

    def markdown(self) -> str:
        return "\n".join([self.header(), *map(self.row, self.speeds), "", *self.notes]).strip()


def write_section(name: str, text: str) -> None:
    """Replace the text between `<!-- name -->` and `<!-- end -->` in the page on performance."""
    page = DOCS / "performance.md"
    pattern = re.compile(rf"(<!-- {re.escape(name)} -->\n).*?(<!-- end -->)", re.DOTALL)
    content, found = pattern.subn(lambda match: f"{match[1]}{text}\n{match[2]}", page.read_text())
    if not found:
        raise ValueError(f"{page} has no section marked <!-- {name} -->")
    page.write_text(content)


def plot(heats: list[Heat], title: str) -> None:
    """Bars are relative to the best peer, and labelled in tokens per second."""
    figure = Figure(figsize=(6 * len(heats), 3.8), layout="constrained")
    figure.suptitle(title)
    for axes, heat in zip(figure.subplots(1, len(heats), sharey=True, squeeze=False)[0], heats, strict=True):
        colours = {program: iter(shades) for program, shades in COLOURS.items()}
        width = 0.8 / len(heat.servers)
        for place, server in enumerate(heat.servers):
            speeds = [row[server] for row in heat.speeds.values()]
            heights = [row[server] / max(list(row.values())[1:]) for row in heat.speeds.values()]
            offsets = [index - 0.4 + width * (place + 0.5) for index in range(len(speeds))]
            bars = axes.bar(offsets, heights, width, label=server, color=next(colours[server.split()[0]]))
            axes.bar_label(bars, [f"{speed:.0f}" for speed in speeds], fontsize=7)
        axes.set_xticks(range(len(heat.speeds)), list(heat.speeds))
        axes.set(title=heat.title, ylabel="Relative to the best peer\n(labels: tokens/s)")
        axes.label_outer()
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=len(heat.servers), frameon=False, fontsize=8)
    figure.savefig(DOCS / "race.png", dpi=130)
