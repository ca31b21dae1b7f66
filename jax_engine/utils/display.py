"""How results look in a terminal and in a notebook. Users' text is never read as markup."""

import html
from collections.abc import Iterable, Sequence
from typing import TypeVar

_MOST_RESULTS = 30
_MOST_CHARACTERS = 2000
# <pre> also keeps a notebook from typesetting what lies between two dollar signs.
_CELL = '<td style="text-align:left;vertical-align:top"><pre style="{}">{}</pre></td>'
_WRAPPED = "white-space:pre-wrap;margin:0;background:none"


class Shown:
    """An object whose plain-text form in a notebook is its `str`."""

    def __init_subclass__(cls) -> None:
        # IPython prefers a dataclass's own __repr__ to a method that is only inherited.
        cls._repr_pretty_ = lambda self, printer, _: printer.text(str(self))  # type: ignore[attr-defined]


class Tabular(Shown):
    """A result that is displayed as rows of a table."""

    def _rows(self) -> list[dict[str, object]]:
        raise NotImplementedError

    def __str__(self) -> str:
        return _as_text(self._rows())

    def _repr_html_(self) -> str:
        return _as_html(self._rows())


Result = TypeVar("Result", bound=Tabular)


class Results(Shown, list[Result]):
    """A list of results that is displayed as one table."""

    def __str__(self) -> str:
        if not self._is_tabular:
            return repr(self)
        return "\n\n".join(filter(None, [_as_text(self._rows), self._rest]))

    def _repr_html_(self) -> str | None:
        return _as_html(self._rows, self._rest) if self._is_tabular else None

    @property
    def _is_tabular(self) -> bool:
        return bool(self) and all(isinstance(each, Tabular) for each in self[:_MOST_RESULTS])

    @property
    def _rows(self) -> list[dict[str, object]]:
        return [row for result in self[:_MOST_RESULTS] for row in result._rows()]

    @property
    def _rest(self) -> str:
        return f"and {len(self) - _MOST_RESULTS:,} more" * (len(self) > _MOST_RESULTS)


def html_table(headings: Iterable[str], rows: Iterable[Sequence[object]], note: str = "") -> str:
    head = "".join(f'<th style="text-align:left">{html.escape(each)}</th>' for each in headings)
    body = "".join(
        f"<tr>{''.join(_CELL.format(_WRAPPED, html.escape(str(each))) for each in row)}</tr>"
        for row in rows
    )
    foot = f"<p>{html.escape(note)}</p>" * bool(note)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{foot}"


def _as_html(rows: list[dict[str, object]], note: str = "") -> str:
    headings = list(dict.fromkeys(key for row in rows for key in row))
    cells = ([_shortened(str(row.get(key, ""))) for key in headings] for row in rows)
    return html_table(headings, cells, note)


def _as_text(rows: list[dict[str, object]]) -> str:
    width = max((len(key) for row in rows for key in row), default=0) + 2

    def line(key: str, value: object) -> str:
        # Spelled out, so that a model's output cannot steer the terminal.
        shown = (
            c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in _shortened(str(value))
        )
        return key.ljust(width) + "".join(shown).replace("\n", "\n" + " " * width)

    return "\n\n".join("\n".join(line(*item) for item in row.items()) for row in rows)


def _shortened(text: str) -> str:
    if len(text) <= _MOST_CHARACTERS:
        return text
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]} [{len(text) - 2 * half:,} more characters] {text[-half:]}"
