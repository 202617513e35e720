"""Reads CSV and xlsx tables as people save them, and writes them so that text stays text."""

from __future__ import annotations

import csv
import io
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from gsadist.errors import InputError, listing, quiet, suggest

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

MISSING = ("", ".", "na", "nan", "n/a", "#n/a", "null", "none")
_SEPARATORS = ",;\t"
#: How many rows may precede the header.
_TITLE_ROWS = 50
_ROWS_AT_ONCE = 50_000


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


class Table:
    """Cells under a header. Column names are matched to `known` ones whatever their case.

    The header is the first row that names `anchors`, or any known column if there are none.
    Rows are indexed by their line in the file. Columns named in `numeric` are never asked for their
    texts, which lets a large CSV file be read ten times faster.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | pd.DataFrame,
        known: Iterable[str],
        anchors: Callable[[set[str]], bool] | None = None,
        expected: str = "",
        numeric: Iterable[str] = (),
    ):
        import pandas as pd

        self.known = known = list(known)
        self.exact = set(known)
        self.folded: dict[str, list[str]] = {}
        for name in self.exact:
            self.folded.setdefault(name.lower(), []).append(name)
        self.is_header = anchors or (lambda names: bool(names & self.exact))
        self.expected = expected or f"any of the columns {listing(known, 8)}"
        self.decimal_comma, self.numeric = False, set(numeric)
        if isinstance(source, pd.DataFrame):
            self.name, frame = "The table", source.reset_index(drop=True)
            frame.index += 1
        else:
            self.name = os.fspath(source)
            is_sheet = self.name.lower().endswith((".xlsx", ".xlsm"))
            frame = self._read_sheet() if is_sheet else self._read_csv()
        names = [self._match(name) for name in frame.columns]
        if twice := {name for name in names if name and names.count(name) > 1}:
            raise InputError(f"{self.name} has the column {listing(sorted(twice))} twice.")
        frame = frame.set_axis(names, axis=1)
        self.frame = frame.loc[:, [bool(name) for name in names]]
        if self.frame.empty:
            raise InputError(f"{self.name} has no rows. It needs {self.expected}, with values.")

    @property
    def columns(self) -> list[str]:
        return list(self.frame.columns)

    def __len__(self) -> int:
        return len(self.frame)

    def _match(self, cell: object) -> str:
        name = "" if cell is None else str(cell).strip().removeprefix("#")
        matches = self.folded.get(name.lower(), [])
        return matches[0] if name not in self.exact and len(matches) == 1 else name

    def _find_header(self, rows: Iterable[Sequence[object]]) -> tuple[int, int] | None:
        """How many known columns the header has, and its position."""
        for position, row in zip(range(_TITLE_ROWS), rows, strict=False):
            names = {self._match(cell) for cell in row}
            if self.is_header(names):
                return len(names & self.exact), position
        return None

    def _no_header(self, first: Sequence[object]) -> InputError:
        cells = [str(cell) for cell in first if cell]
        found = (
            f"Its first row has {listing(cells, 8)}. {suggest(cells[0], self.known)}"
            if cells
            else "It is empty."
        )
        if len(cells) == 1 and " " in cells[0]:
            found += " Separate columns by commas, semicolons or tabs."
        return InputError(f"{self.name} has no header with {self.expected}. {found}")

    def _read_csv(self) -> pd.DataFrame:
        text = read_text(self.name)
        file = io.StringIO(text.rstrip())

        def rows(separator: str) -> Iterator[list[str]]:
            file.seek(0)
            return csv.reader(file, delimiter=separator, skipinitialspace=True)

        try:
            found = [(header, x) for x in _SEPARATORS if (header := self._find_header(rows(x)))]
            if not found:
                raise self._no_header(re.split("[,;\t]", text.strip().partition("\n")[0][:500]))
            (_, position), separator = max(found, key=lambda item: item[0][0])
            self.decimal_comma = separator != ","
            names = next(islice(rows(separator), position, None))
            plain = self._read_plain(file, separator, names, position)
            return self._frame(rows(separator), position) if plain is None else plain
        except csv.Error as error:
            raise InputError(f"{self.name} is not a CSV table: {error}.") from None

    def _read_plain(
        self, body: IO[str], separator: str, header: list[str], position: int
    ) -> pd.DataFrame | None:
        """The rows after the header by pandas, or None unless each is simply a row of numbers."""
        import pandas as pd

        numeric = [i for i, name in enumerate(header) if self._match(name) in self.numeric]
        if not numeric:
            return None
        try:
            with quiet():
                frame = pd.read_csv(
                    body,
                    sep=separator,
                    header=None,
                    skipinitialspace=True,
                    skip_blank_lines=False,
                    dtype={i: object for i in range(len(header)) if i not in numeric},
                    na_values=dict.fromkeys(numeric, (*MISSING, "NA", "NaN")),
                    keep_default_na=False,
                )
        except ValueError:
            return None
        if (
            frame.shape[1] != len(header)
            or not header[-1].strip()
            or any(frame[i].dtype.kind not in "fi" for i in numeric)
            or frame[numeric].isna().all(axis=1).any()
        ):
            return None
        return frame.set_axis(header, axis=1).set_axis(frame.index + position + 2)

    def _read_sheet(self) -> pd.DataFrame:
        import openpyxl

        try:
            book = openpyxl.load_workbook(self.name, read_only=True, data_only=True)
            sheets = [
                [["" if c is None else str(c) for c in row] for row in s.values] for s in book
            ]
            book.close()
        except Exception as error:
            raise InputError(f"Cannot read {self.name} as a workbook: {error}") from None
        found = [(header, rows) for rows in sheets if (header := self._find_header(rows))]
        if not found:
            raise self._no_header(next((row for rows in sheets for row in rows), []))
        if len(found) > 1:
            raise InputError(f"{self.name} has {len(found)} sheets that fit. Keep only one.")
        return self._frame(found[0][1], found[0][0][1])

    def _frame(self, rows: Iterable[list[str]], position: int) -> pd.DataFrame:
        import numpy as np
        import pandas as pd

        rows = islice(rows, position, None)
        header, cells, lines = next(rows), [], []
        width = max(i + 1 for i, cell in enumerate(header) if cell.strip())
        for line, row in enumerate(rows, position + 2):
            if len(row) > width and "".join(row[width:]).strip():
                raise InputError(
                    f"{self.name}, row {line}: there are more cells than column names. "
                    "Put quotes around a cell that holds the separator."
                )
            is_comment = row and row[0].startswith("#") and not "".join(row[1:]).strip()
            if "".join(row).strip() and row != header and not is_comment:
                # One flat list, since a list for each row would keep the garbage collector busy.
                cells += row if len(row) == width else (row + [""] * width)[:width]
                lines.append(line)
        values = np.array(cells, object).reshape(-1, width)
        return pd.DataFrame(
            values, index=np.array(lines, int), columns=header[:width], dtype=object
        )

    def error(self, position: int, message: str) -> InputError:
        return InputError(f"{self.name}, row {self.frame.index[position]}: {message}")

    def only(self, allowed: Iterable[str]) -> None:
        allowed = list(allowed)
        if unknown := [name for name in self.columns if name not in allowed]:
            raise InputError(
                f"{self.name} has an unknown column {unknown[0]!r}. {suggest(unknown[0], allowed)} "
                f"Rename or remove {listing(unknown)}."
            )

    def need(self, *names: str) -> None:
        for name in names:
            if name not in self.columns:
                raise InputError(
                    f"{self.name} needs a column {name!r}. It has {listing(self.columns)}."
                )

    def texts(self, column: str) -> list[str]:
        cells = self.frame[column]
        return [str(cell).strip() for cell in cells.astype(object).where(cells.notna(), "")]

    def labels(self, column: str, known: Sequence[str]) -> list[str]:
        """Texts, spelt as in `known` where only their case differs."""
        folded = [name.lower() for name in known]
        spelling = {
            low: name for low, name in zip(folded, known, strict=True) if folded.count(low) == 1
        }
        return [spelling.get(text.lower(), text) for text in self.texts(column)]

    def number(self, position: int, column: str, text: str) -> float:
        """One cell's number, or NaN if it is missing."""
        if text.lower() in MISSING:
            return math.nan
        if self.decimal_comma and "," in text:
            if self._commas_are_ambiguous(column):
                raise self.error(
                    position, f"{column} is {text!r}, where the comma may mark decimals or "
                    "thousands. Save the table with decimal points."
                )  # fmt: skip
            text = text.replace(",", ".")
        try:
            return float(text.replace("−", "-"))
        except ValueError:
            raise self.error(position, f"{column} is {text!r}, which is not a number.") from None

    def _commas_are_ambiguous(self, column: str) -> bool:
        if not hasattr(self, "_ambiguous"):
            cells = (cell.strip() for cell in self.frame.to_numpy().ravel())
            commas = (cell for cell in cells if re.fullmatch(r"<?\s*-?\d+,\d+([eE].*)?", cell))
            self._ambiguous = all(re.fullmatch(r"<?\s*-?[1-9]\d{0,2},\d{3}", c) for c in commas)
        return self._ambiguous

    def numbers(self, column: str, *, required: bool = False) -> np.ndarray:
        import numpy as np

        try:
            values = self.frame[column].to_numpy(dtype=float)
        except (ValueError, TypeError):
            values = np.array([self.number(i, column, x) for i, x in enumerate(self.texts(column))])
        if required and not np.isfinite(values).all():
            raise self.error(
                int(np.argmin(np.isfinite(values))), f"{column} needs a finite number."
            )
        return values

    def matrix(self, columns: Sequence[str]) -> np.ndarray:
        """Finite numbers (row, column)."""
        import numpy as np

        frame = self.frame[list(columns)]
        if all(kind.kind in "fiub" for kind in frame.dtypes):
            values = np.ascontiguousarray(frame.to_numpy(dtype=float, na_value=np.nan))
            if np.isfinite(values).all():
                return values
        return np.column_stack([self.numbers(name, required=True) for name in columns])


def _defused(cell: Any) -> Any:
    """A spreadsheet runs a CSV cell that starts like a formula; an apostrophe keeps it text."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell


def write_csv(frame: pd.DataFrame, file: IO[str], *, header: bool = True) -> None:
    frame = frame.rename(columns=_defused)
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        risky = {
            cell: _defused(cell) for cell in frame[name].unique() if _defused(cell) is not cell
        }
        frame[name] = frame[name].replace(risky) if risky else frame[name]
    # In blocks, since an unbuffered stdout, as in many containers, would take a call for each row.
    for first in range(0, max(len(frame), 1), _ROWS_AT_ONCE):
        # Python prints a number in half the time that NumPy takes, to the same digits.
        block = frame.iloc[first : first + _ROWS_AT_ONCE].astype(object)
        file.write(block.to_csv(index=False, header=header and not first, lineterminator="\n"))


def write_xlsx(sheets: dict[str, pd.DataFrame], path: str | os.PathLike[str]) -> None:
    import pandas as pd
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    def legal(cell: Any) -> Any:
        return ILLEGAL_CHARACTERS_RE.sub(" ", cell) if isinstance(cell, str) else cell

    with pd.ExcelWriter(path, engine="openpyxl") as writer:
        for name, frame in sheets.items():
            frame = frame.rename(columns=legal).map(legal)
            frame.to_excel(writer, sheet_name=name, index=False, freeze_panes=(1, 0))
            for row in writer.sheets[name].iter_rows():
                for cell in row:
                    if cell.data_type in ("f", "e"):
                        cell.data_type = "s"


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Name the file in an error from writing it."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from None


def require_suffix(path: str | os.PathLike[str], *suffixes: str) -> None:
    """Keeps a slip of the hand from writing over a study or a model."""
    if not os.fspath(path).lower().endswith(suffixes):
        raise InputError(f"The name {path} must end in {' or '.join(suffixes)}.")
