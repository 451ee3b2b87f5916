"""Text and tables as LaTeX that fits an A4 page, and needs only the package booktabs."""

from collections.abc import Iterator, Sequence

import numpy as np

_SIGNS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After the \\ that ends a row, it would open an argument, and so would a star.
    "*": "{*}",
} | {sign: f"\\{sign}" for sign in "&%$#_{}"}
# In letters of a small font: the line of LaTeX's article, and that of A4 with margins of 25 mm.
NARROW_LINE, WIDE_LINE = 70, 92
_GAP, _LONGEST_WORD, _LINES_ON_A_PAGE = 2, 20, 34

Grid = Sequence[Sequence[str]]


def escaped(text: str) -> str:
    return "".join(_SIGNS.get(character, character) for character in text)


def table(title: str, grid: Grid, notes: Sequence[str], line: int) -> str:
    """Write a table whose first row is its head. A wide or long one goes on in further ones."""
    parts = [page for columns in _side_by_side(grid, line) for page in _pages(columns, line)]
    lines = [r"% Needs \usepackage{booktabs}"]
    for number, (part, widths) in enumerate(parts):
        lines += [r"\begin{table}[htbp]", r"\centering\footnotesize\setlength{\tabcolsep}{4pt}"]
        if number:
            lines += [r"\addtocounter{table}{-1}", r"\caption{Continued.}"]
        else:
            lines += [rf"\caption{{{escaped(title)}.}}"]
        lines += _tabular(part, widths)
        if notes and number == len(parts) - 1:
            lines.append(rf"\par\smallskip\raggedright {escaped(' '.join(notes))}")
        lines.append(r"\end{table}")
    return "\n".join(lines) + "\n"


def _least_widths(grid: Grid) -> np.ndarray:
    """Return each column's longest word. A longer one than `_LONGEST_WORD` may be broken."""
    longest = (
        max(map(len, " ".join(cells).split()), default=1) for cells in zip(*grid, strict=True)
    )
    return np.minimum(list(longest), _LONGEST_WORD) + 1


def _side_by_side(grid: Grid, line: int) -> Iterator[Grid]:
    """Deal the columns to tables that fit a line. Each has the first column."""
    least, chosen = _least_widths(grid) + _GAP, [0]
    for column in range(1, len(least)):
        if len(chosen) > 1 and least[[*chosen, column]].sum() > line:
            yield [[row[at] for at in chosen] for row in grid]
            chosen = [0]
        chosen.append(column)
    yield [[row[at] for at in chosen] for row in grid]


def _pages(grid: Grid, line: int) -> Iterator[tuple[Grid, np.ndarray | None]]:
    """Yield the rows of each page, with the columns' widths if any cell must wrap."""
    sizes = np.array([[len(cell) for cell in row] for row in grid]) + 1
    least, room = _least_widths(grid), line - _GAP * sizes.shape[1]
    wanted = np.maximum(sizes.max(axis=0) - least, 0)
    widths = least + wanted * min(1, max(room - least.sum(), 0) / max(wanted.sum(), 1))
    heights = np.ceil(sizes / widths).max(axis=1)[1:]
    pages = (heights.cumsum() - heights) // _LINES_ON_A_PAGE
    for page in dict.fromkeys(pages) or [0]:
        rows = [row for row, own in zip(grid[1:], pages, strict=True) if own == page]
        yield [grid[0], *rows], widths if sizes.max(axis=0).sum() > room else None


def _tabular(grid: Grid, widths: np.ndarray | None) -> list[str]:
    if widths is None:
        form, rows = "l" * len(grid[0]), [" & ".join(map(escaped, row)) + r" \\" for row in grid]
    else:
        shares = (widths + _GAP) / (widths + _GAP).sum()
        form = "".join(rf"p{{\dimexpr{share:.3f}\linewidth-8.3pt}}" for share in shares)
        rows = [" & ".join(map(_wrapping, row)) + r" \tabularnewline" for row in grid]
    inner = [r"\toprule", rows[0], r"\midrule", *rows[1:], r"\bottomrule"]
    return [rf"\begin{{tabular}}{{{form}}}", *inner, r"\end{tabular}"]


def _wrapping(cell: str) -> str:
    def breakable(word: str) -> str:
        return (
            r"\allowbreak{}".join(map(escaped, word))
            if len(word) > _LONGEST_WORD
            else escaped(word)
        )

    return r"\raggedright " + " ".join(map(breakable, cell.split()))
