"""Tables as Markdown and LaTeX, in which no character of a user's text has a meaning."""

import re
from collections.abc import Callable, Sequence

import pandas as pd

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After the \\ that ends a row, it would open an argument, and so would a star.
    "*": "{*}",
} | {sign: f"\\{sign}" for sign in "&%$#_{}"}


def markdown(title: str, rows: pd.DataFrame, notes: Sequence[str]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", text)

    head, *body = (f"| {' | '.join(cells)} |" for cells in _cells(rows, escape))
    grid = "\n".join([head, "|" + "---|" * len(rows.columns), *body])
    texts = [escape(_one_line(text)) for text in (title, *notes)]
    return "\n\n".join([f"**{texts[0]}**", *[grid] * bool(len(rows.columns)), *texts[1:]]) + "\n"


def latex(title: str, rows: pd.DataFrame, notes: Sequence[str]) -> str:
    def escape(text: str) -> str:
        return "".join(_LATEX.get(character, character) for character in text)

    head, *body = (" & ".join(cells) + r" \\" for cells in _cells(rows, escape))
    lines = [
        r"% Needs \usepackage{booktabs}",
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{escape(_one_line(' '.join([f'{title}.', *notes])))}}}",
        rf"\begin{{tabular}}{{{'l' * len(rows.columns)}}}",
        *[r"\toprule", head, r"\midrule", *body, r"\bottomrule"],
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _cells(rows: pd.DataFrame, escape: Callable[[str], str]) -> list[list[str]]:
    grid = [rows.columns, *rows.to_numpy(object)]
    return [[escape(_one_line(cell)) for cell in line] for line in grid]


def _one_line(cell: object) -> str:
    return " ".join(str(cell).split())
