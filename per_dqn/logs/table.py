"""A CSV file, a Parquet file or a DataFrame, as cells of text that DuckDB turns into arrays.

DuckDB finds the delimiter, the quotes and the header, but guesses no column's type.
"""

import glob
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from per_dqn.errors import SettingsError, import_extra

MOST_BYTES, MOST_CELLS, MOST_COLUMNS = 8 * 10**9, 500_000_000, 1000
_CSV = (
    "read_csv({}, all_varchar=true, header=true, comment='', quote='\"', escape='\"', "
    "hive_partitioning=false, store_rejects=false)"
)
_PARQUET = "read_parquet({}, hive_partitioning=false)"
_LIKE_A_NUMBER = r"\PL*\d([.,]\d.*|(\PL|[eE]\PL)*)"  # Such as 1,5 or 12% or 2.5 kg or a date.


class Table:
    """Rows with no cell filled are left out. Only a column's place enters a query, not its name."""

    def __init__(self, source: Any, title: str, decimal: str = "point") -> None:
        self._duckdb = duckdb = import_extra("duckdb", "logs", "reading a table")
        self.title, self._decimal = title, decimal
        options = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
        self._db = duckdb.connect(config=options | {"temp_directory": ""})
        self._db.execute("SET enable_progress_bar=false; SET TimeZone='UTC'")
        reader = self._file(source) if isinstance(source, Path) else self._frame(source)
        self._db.execute("SET enable_external_access=false")
        self.names: list[str] = [row[0] for row in self._rows(f"DESCRIBE FROM {reader}")]
        if (width := len(self.names)) > MOST_COLUMNS:
            self.refuse(f"it has {width:,} columns, and the limit is {MOST_COLUMNS:,}")
        if width == 1 and reader.startswith("read_csv"):
            self._find_uneven_row(reader.replace("store_rejects=false)", "store_rejects=true)"))
        cells = (f"nullif(trim(#{n + 1}::VARCHAR), '') AS c{n}" for n in range(width))
        filled = f"coalesce({', '.join(map(self._cell, self.names))}) IS NOT NULL"
        self._all = f"(SELECT {', '.join(cells)} FROM {reader})"
        self._filled, self._cells = filled, f"(FROM {self._all} WHERE {filled})"
        most = MOST_CELLS // width
        [(self.size,)] = self._rows(f"SELECT count(*) FROM (FROM {self._cells} LIMIT {most + 1})")
        if self.size > most:
            self.refuse(f"it has more than {MOST_CELLS:,} cells, which is the limit")
        if not self.size:
            self.refuse("it has no rows below its header")

    def close(self) -> None:
        self._db.close()

    def numbers(self, names: Sequence[str], truths: Sequence[str] = ()) -> dict[str, np.ndarray]:
        """NaN for a cell that is no finite number. In `truths`, yes and true are 1."""
        casts = []
        for name in names:
            cell = self._cell(name)
            swapped = f"translate({cell}, ',.', '.,')" if self._decimal == "comma" else cell
            truth = f"try_cast({cell} AS BOOLEAN)::DOUBLE, " * (name in truths)
            casts.append(f"coalesce(try_cast({swapped} AS DOUBLE), {truth}'nan'::DOUBLE)")
        columns = dict(zip(names, self._arrays(casts), strict=True))
        for column in columns.values():
            column[np.isinf(column)] = np.nan
        return columns

    def is_mostly_numbers(self, name: str) -> bool:
        """By its cells, or by its different values, since one mark may stand for many gaps."""
        cell = self._cell(name)
        is_number = f"regexp_full_match({cell}, '{_LIKE_A_NUMBER}')"
        values = [f"approx_count_distinct({cell}) FILTER ({no}{is_number})" for no in ("", "NOT ")]
        mostly = f"coalesce(avg({is_number}::INT), 1) >= 0.5 OR {values[0]} > {values[1]}"
        return self._rows(f"SELECT {mostly} FROM {self._cells}")[0][0]

    def is_blank(self, name: str) -> np.ndarray:
        return self._arrays([f"{self._cell(name)} IS NULL"])[0]

    def labels(self, name: str, most: int) -> tuple[np.ndarray, list[str]]:
        """Each row's place among the sorted labels, or -1. Letter case tells no two apart."""
        cell = f"nfc_normalize({self._cell(name)})"
        groups = f"{self._cells} WHERE {cell} IS NOT NULL GROUP BY lower({cell})"
        query = f"SELECT min({cell}) FROM {groups} ORDER BY lower({cell}) LIMIT {most + 1}"
        labels = [label for (label,) in self._rows(query)]
        if len(labels) > most:
            self.refuse(f"column {name!r} has over {most:,} different texts, too many categories")
        return self._codes(f"lower({cell})"), labels

    def identities(self, name: str) -> np.ndarray:
        """A number for each different text, in the order of their values. -1 for a blank."""
        return self._codes(self._cell(name))

    def times(self, name: str) -> np.ndarray:
        """Microseconds, or NaN. A date must begin with its year, since 01/02 is ambiguous."""
        cell = self._cell(name)
        dated = f"CASE WHEN regexp_matches({cell}, '^\\d{{4}}') THEN {cell} END"
        kinds = f"try_cast({dated} AS TIMESTAMPTZ)", f"try_cast({cell} AS TIME)"
        casts = ", ".join(f"epoch_us({kind})::DOUBLE" for kind in kinds)
        return self._arrays([f"coalesce({casts}, 'nan'::DOUBLE)"])[0]

    def refuse(self, cause: str) -> NoReturn:
        raise SettingsError(f"{self.title}: {cause}")

    def refuse_cell(self, name: str, index: int, problem: str) -> NoReturn:
        numbered = f"(SELECT row_number() OVER () AS n, * FROM {self._all}) WHERE {self._filled}"
        query = f"SELECT n, {self._cell(name)} FROM {numbered} LIMIT 1 OFFSET {index}"
        [(row, text)] = self._rows(query)
        found = "is empty" if text is None else f"holds {text[:40]!r}, {problem}"
        if self._decimal == "point" and re.fullmatch(r"-?[\d.]+,\d+", text or ""):
            found += "; if that is a decimal comma, set columns.decimal=comma"
        self.refuse(f"column {name!r}, in row {row:,} below the header, {found}")

    def _file(self, path: Path) -> str:
        if (size := path.stat().st_size) > MOST_BYTES:
            self.refuse(f"it has {size / 1e9:.1f} GB, and the limit is {MOST_BYTES / 1e9:.0f} GB")
        with path.open("rb") as file:
            start = file.read(4)
        if start[:2] in (b"PK", b"\xd0\xcf", b"\xff\xfe", b"\xfe\xff"):
            self.refuse("it is a workbook, an archive or UTF-16 text; save it as CSV in UTF-8")
        name, pattern = (_literal(text) for text in (str(path), glob.escape(str(path))))
        self._db.execute(f"SET allowed_paths=[{name}, {pattern}]")
        return (_PARQUET if start == b"PAR1" else _CSV).format(pattern)

    def _find_uneven_row(self, lenient: str) -> None:
        """One such row makes DuckDB see a single column, unless it may set rows aside."""
        self._rows(f"SELECT count(COLUMNS(*)) FROM {lenient}")
        for line, text in self._rows("SELECT line, csv_line FROM reject_errors ORDER BY 1 LIMIT 1"):
            self.refuse(f"line {line:,} has more or fewer cells than the header: {text[:80]!r}")

    def _frame(self, frame: Any) -> str:
        try:
            self._db.register("frame", frame)
        except self._duckdb.Error as error:
            self._fail(error)
        return "frame"

    def _cell(self, name: str) -> str:
        return f"c{self.names.index(name)}"

    def _codes(self, value: str) -> np.ndarray:
        distinct = f"(SELECT DISTINCT {value} AS v FROM {self._cells} WHERE v IS NOT NULL)"
        order = "v" if value.startswith("lower") else "try_cast(v AS DOUBLE), length(v), v"
        self._rows(f"CREATE OR REPLACE TYPE known AS ENUM (FROM {distinct} ORDER BY {order})")
        return self._arrays([f"coalesce(enum_code({value}::known)::INT, -1)"])[0]

    def _arrays(self, expressions: Sequence[str]) -> list[np.ndarray]:
        named = ", ".join(f"{each} AS a{n}" for n, each in enumerate(expressions))
        try:
            found = self._db.execute(f"SELECT {named} FROM {self._cells}").fetchnumpy()
        except self._duckdb.Error as error:
            self._fail(error)
        return [np.asarray(column) for column in found.values()]

    def _rows(self, query: str) -> list[Any]:
        try:
            return self._db.execute(query).fetchall()
        except self._duckdb.Error as error:
            self._fail(error)

    def _fail(self, error: Exception) -> NoReturn:
        """DuckDB goes on to list its own options, which are of no use to our user."""
        cause = str(error).partition("Possible ")[0].partition("The search space")[0]
        self.refuse(
            f"it can't be read as a table in UTF-8, with as many cells in each row as in its "
            f"header. {' '.join(cause.split())[:400]}"
        )


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
