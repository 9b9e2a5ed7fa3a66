"""Tolerant reading of delimited text tables.

A table may use any of `SEPARATORS`, and may have title lines above its header and blank rows. A key is a header after
`normalize_header`. A location, such as "row 3", identifies a row by its line number, from 1.
"""

import codecs
import csv
import io
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

SEPARATORS = "\t;,|"
MAX_HEADER_LINE = 100

_FORMATS_BY_SIGNATURE = {
    b"PK\x03\x04": "an Excel or OpenDocument workbook, or another ZIP archive. Save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel 97 workbook. Save it as CSV",
    b"ooBinaryFile": "in Praat's binary format. Use Save as text file",
    b'"Praat chronological': "in Praat's chronological format. Use Save as text file",
    b"SQLite format 3": "an SQLite database, such as an Audacity project. Export its labels",
    b"MATLAB": "a binary MATLAB file. Only names that end in .not.mat are read as such",
    b"\x89HDF": "a binary HDF5 file. Save its events as CSV",
}
_FORMULA_PREFIX = r"'*+[=+\-@\t\r]"
_FORMULA_START = re.compile(f"^(?={_FORMULA_PREFIX})")
_FORMULA_ESCAPE = re.compile(f"^'(?={_FORMULA_PREFIX})")
_TSV_SYNTAX = re.compile(r'^ *"|[\t\r\n]')
# A tab-separated cell that starts with a quotation mark. A quoted one never extends into a row of times.
_QUOTE_CELL = re.compile(
    r"""(?<![^\t\n])\ *+(?:
        "(?P<quoted>(?:[^"\n] | "" | \n(?![\d.,]++\t))*+)"(?![^\t\n])
      | "[^\t\n]*+
    )""",
    re.VERBOSE,
)
_DECIMAL_NUMBER = re.compile(r"[-+]?[\d.,]++([eE][-+]?\d++)?")
_TEXT_DTYPES = dict.fromkeys(["file", "label", "reference", "recording", "stem"], str)
_CELL_FORMATS = {
    str: (r".+", "text"),
    int: (r"\d+(\.0)?", "an integer"),  # not 1.200, which may mean 1200
    float: (r"-?\d+(\.\d*)?([eE][-+]?\d+)?", "a number"),
}

type Table = pd.DataFrame | Mapping[str, pd.Series | np.ndarray]


class Column:
    """A header, and the non-empty cells below it by location. Empty cells cost neither time nor memory."""

    def __init__(self, name: str, separator: str | None = None, has_header: bool = False) -> None:
        self.name = name.strip()
        self.key = normalize_header(name)
        self.separator = separator  # None unless the column is from delimited text
        self.has_header = has_header  # False if `name` is inferred, or is a JSON field
        self.cells: dict[str, str] = {}

    def get_numeric_cell(self, location: str) -> str:
        """Return a cell with its decimal comma replaced by a point, unless the comma is the table's separator."""
        cell = self.cells.get(location, "")
        return cell if self.separator in (",", None) else cell.replace(",", ".")

    def matches_pattern(self, pattern: re.Pattern[str]) -> bool:
        """Return whether every cell matches `pattern`."""
        return all(map(pattern.fullmatch, self.cells.values()))


def read_text(path: Path) -> str:
    """Read UTF-8 text, or UTF-16 text with a byte-order mark, as Praat and Excel save it."""
    with path.open("rb") as file:
        head = file.read(64)
    for signature, description in _FORMATS_BY_SIGNATURE.items():
        if head.startswith(signature):
            raise ValueError(f"it is {description}")
    is_utf16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if b"\0" in head[:8] and not is_utf16:
        raise ValueError("it is binary, or UTF-16 without a byte-order mark. Save it as UTF-8 text")
    return path.read_text(encoding="utf-16" if is_utf16 else "utf-8-sig")


def normalize_header(name: str) -> str:
    """Return the lower-case ASCII letters of `name`: "Begin Time (s)" becomes "begintimes"."""
    return re.sub("[^a-z]", "", name.lower())


def find_table(lines: list[str], is_header: Callable[[list[str]], object]) -> list[Column]:
    """Return the columns below the first line whose keys satisfy `is_header`, or no columns."""
    for line_number, line in enumerate(lines[:MAX_HEADER_LINE], 1):
        for separator in SEPARATORS:
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if is_header([normalize_header(name) for name in header]):
                return parse_columns(lines, separator, header, line_number)
    return []


def parse_columns(lines: list[str], separator: str, header: list[str], skipped_count: int = 0) -> list[Column]:
    """Parse the lines after the first `skipped_count` into the columns of `header`."""
    text = "\n".join(lines[skipped_count:])
    if separator == "\t":
        text = _escape_literal_quotes(text, is_all_quoted=any(line.startswith('"') for line in lines))
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    columns = [Column(name, separator, has_header=skipped_count > 0) for name in header]
    for cells in reader:
        location = f"row {skipped_count + reader.line_num}"
        if "".join(cells[len(header) :]).strip():
            raise ValueError(f"{location} has more than {len(header)} cells. Is a separator inside a label or number?")
        for column, cell in zip(columns, map(str.strip, cells), strict=False):
            if cell and cells[0] != "\\":  # Audacity's frequency rows begin with a backslash
                column.cells[location] = cell if separator == "\t" else _FORMULA_ESCAPE.sub("", cell)
    return columns


def _escape_literal_quotes(text: str, is_all_quoted: bool) -> str:
    """Escape the quotation marks that are part of a label.

    Audacity and Raven never quote a cell, and Excel quotes only one that holds a separator or a quotation mark.
    """

    def escape_cell(match: re.Match[str]) -> str:
        is_quoted = match["quoted"] is not None and (is_all_quoted or re.search(r'[\t\n,;"]', match["quoted"]))
        return match[0] if is_quoted else quote_text(match[0])

    return _QUOTE_CELL.sub(escape_cell, text)


def quote_text(text: str) -> str:
    """Enclose `text` in quotation marks and double those within it, as CSV and Praat do."""
    return '"' + text.replace('"', '""') + '"'


def find_column(columns: list[Column], key: str) -> Column:
    """Return the column with `key`, or an empty column. Raise `ValueError` if there are two."""
    matches = [column for column in columns if column.key == key]
    if len(matches) > 1:
        raise ValueError(f"the header names {key} twice")
    return matches[0] if matches else Column("")


def list_locations(columns: list[Column]) -> list[str]:
    """List the rows that have a cell in any of `columns`, in order."""
    locations = {location for column in columns for location in column.cells}
    return sorted(locations, key=lambda location: int(location.removeprefix("row ")))


def check_decimal_marks(columns: list[Column]) -> None:
    """Refuse a mix of decimal commas and points, in which 1.200 may mean 1200."""
    examples: dict[str, str] = {}
    for column in columns:
        for location, cell in column.cells.items():
            if column.separator not in (",", None) and _DECIMAL_NUMBER.fullmatch(cell):
                for mark in {",", "."} & set(cell):
                    examples.setdefault(mark, f"{location} has {cell[:40]!r}")
    if len(examples) > 1:
        raise ValueError(f"the decimal marks are mixed: {examples[',']}, and {examples['.']}. Use one of them")


@contextmanager
def prefix_errors(path: Path) -> Iterator[None]:
    """Re-raise parsing errors as a `ValueError` whose message starts with `path`."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it again as UTF-8") from error
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from error


def read_columns(path: Path, **dtypes: type[str] | type[int] | type[float]) -> pd.DataFrame:
    """Read the columns named in `dtypes`, which every row must fill. The index holds each row's location."""
    with prefix_errors(path):
        required_keys = set(map(normalize_header, dtypes))
        table = find_table(read_text(path).split("\n"), required_keys.issubset)
        if not table:
            raise ValueError(f"no header names {', '.join(dtypes)}")
        columns = {name: find_column(table, normalize_header(name)) for name in dtypes}
        check_decimal_marks([column for name, column in columns.items() if dtypes[name] is float])
        rows = {
            location: [_parse_cell(column, location, name, dtypes[name]) for name, column in columns.items()]
            for location in list_locations(table)
        }
    return pd.DataFrame(rows.values(), index=list(rows), columns=list(dtypes)).astype(dtypes)


def _parse_cell(column: Column, location: str, name: str, dtype: type) -> str | float:
    pattern, expected = _CELL_FORMATS[dtype]
    cell = column.cells.get(location, "")
    text = cell if dtype is str else column.get_numeric_cell(location)
    if not re.fullmatch(pattern, text):
        raise ValueError(f"{location} has {cell!r} for {name}, which must be {expected}")
    return text if dtype is str else float(text)


def format_csv(table: Table, float_format: str = "%.6g") -> str:
    """Format `table` as CSV. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    file = io.StringIO()
    rows = _format_rows(table, float_format, partial(_FORMULA_START.sub, "'"))
    csv.writer(file, lineterminator="\n").writerows(rows)
    return file.getvalue()


def format_tsv(table: Table, float_format: str, has_header: bool = True) -> str:
    """Format `table` for Audacity or Raven, which show quotation marks as text, so as few cells as possible get any."""
    header, *rows = _format_rows(
        table, float_format, lambda text: quote_text(text) if _TSV_SYNTAX.search(text) else text
    )
    return "".join("\t".join(row) + "\n" for row in [header] * has_header + rows)


def _format_rows(table: Table, float_format: str, escape_text: Callable[[str], str]) -> list[Sequence[str]]:
    """Return the header and the rows. On a short table, pandas' writer takes as long as detecting its events."""

    def format_cell(value: object) -> str:
        if isinstance(value, str):
            return escape_text(value)
        return "" if pd.isna(value) is True else str(value)

    def format_column(column: pd.Series | np.ndarray) -> list[str]:
        if column.dtype.kind == "f":
            return ["" if math.isnan(value) else float_format % value for value in np.asarray(column, float).tolist()]
        is_time = column.dtype.kind in "mM"  # pandas omits the time of day from a column of dates
        return list(map(format_cell, (column.astype(str) if is_time else column).tolist()))

    columns = [format_column(column) for _, column in table.items()]
    return [list(map(format_cell, table)), *zip(*columns, strict=True)]


def read_csv(path: Path) -> pd.DataFrame:
    """Read a table written by `format_csv`. Names such as 007 and NA stay text."""

    def unescape_value(value: object) -> object:
        return _FORMULA_ESCAPE.sub("", value) if isinstance(value, str) else value

    table = pd.read_csv(path, dtype=_TEXT_DTYPES, keep_default_na=False, na_values=[""]).rename(columns=unescape_value)
    for name, column in table.select_dtypes(exclude=["number", "bool"]).items():
        table[name] = column.map({value: unescape_value(value) for value in column.unique()})
    return table
