"""Figures, their targets, and Markdown tables of them."""

from dataclasses import dataclass, field

HEADER = ("Figure", "Target", "Met")


@dataclass(frozen=True)
class Target:
    limit: float
    unit: str = "x"
    at_least: bool = False

    def judge(self, figure: float) -> list[str]:
        """The cells under HEADER."""
        met = figure >= self.limit if self.at_least else figure <= self.limit
        bound = "at least" if self.at_least else "at most"
        return [f"{number(figure)}{self.unit}", f"{bound} {self.limit:g}{self.unit}", "yes" if met else "**no**"]


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)
    note: str = ""

    def add(self, *cells: str) -> None:
        self.rows.append([*cells, *[""] * (len(self.header) - len(cells))])

    def markdown(self) -> str:
        header, *rows = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in self._lines())
        rule = "|---|" + "--:|" * (len(self.header) - 1)
        return "\n".join([f"## {self.title}", "", header, rule, *rows, *(["", self.note] if self.note else []), ""])

    def _lines(self) -> list[list[str]]:
        return [self.header, *self.rows]


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def duration(seconds: float) -> str:
    return f"{number(seconds)} s" if seconds >= 1 else f"{number(1000 * seconds)} ms"


def slowdown(baseline: float, seconds: float, most: float) -> list[str]:
    """Two times, and then the cells under HEADER."""
    return [duration(baseline), duration(seconds), *Target(most).judge(seconds / baseline)]
