"""The formats."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import pyarrow as pa
import torch

from ...._base.errors import Fault, FileFormatError, ValidationError
from ...._base.keys import Path
from ...._record import Record
from ...damage import blaming
from ...format import ReadOptions
from ...paths import FilePath
from ...spellings import Spellings
from ...table import CHUNK_BYTES, Table
from ..text import TextFormat
from .authorship import Verdict
from .blocks import Block, RowLines, blocks_of
from .cells import CellReader, reads_numbers, reads_only_text
from .header import Header, field_of, find_header, label
from .kernels import is_blank
from .strays import Tally, check_totals, label_of_totals
from .writing import write_rows


class Csv(TextFormat):
    """Text with a header. What its cells mean is found on reading."""

    delimiter = ","

    def read_tables(
        self, path: FilePath, spellings: Spellings, options: ReadOptions
    ) -> Iterator[Table]:
        """The rows under the header."""
        with blaming(path):
            size = CHUNK_BYTES * (2 if options.whole else 1)  # larger ones outgrow the caches
            header = find_header(path, self.delimiter, spellings)
            yield from _CsvFile(path, header, spellings, size).read()

    def write_rows(self, file: BinaryIO, records: Iterable[Record]) -> None:
        """A list or a dict goes in one cell, as JSON."""
        write_rows(file, records, self.delimiter)


class Tsv(Csv):
    """The same, with tabs."""

    delimiter = "\t"


class _CsvFile:
    """The rows under a header."""

    def __init__(self, path: FilePath, header: Header, spellings: Spellings, size: int) -> None:
        self._path, self._header, self._size, self._schema = path, header, size, spellings.schema
        labels = [label(name, at) for at, name in enumerate(header.names)]
        targets = {name: field_of(name, spellings) for name in labels}
        self._specs = {name: target.field.spec for name, target in targets.items() if target}
        self._numeric = {name for name, spec in self._specs.items() if reads_numbers(spec)}
        if self._schema is None:
            self._numeric = set(labels)
        self._wants = spellings.wants
        self._numeric = {name for name in self._numeric if self._wants([name])}
        self._cells = CellReader(header.delimiter, functools.cache(self._judge), self._look_ahead)

    def read(self) -> Iterator[Table]:
        """Tables to decode, and then an error for what only the whole file shows."""
        tallies: dict[str, Tally] = defaultdict(Tally)
        last = None
        for block, table in self._split():
            self._check_index(table)
            for (name,), column in table.columns.items():
                if name in self._numeric:
                    self._cells.learn(column)
                if self._schema is None and self._wants([name]):
                    tallies[name].add(column, table.lines)
            table.decode = functools.partial(self._cells.decode, block.text)
            last = (block, table) if table.count else last
            yield table
        if last:
            self._check_last_row(*last)
        for name, tally in tallies.items():
            tally.check(name)

    def _check_index(self, table: Table) -> None:
        name = label("", 0)
        is_unknown = not (self._header.names[0] or name in self._specs) and (name,) in table.columns
        if is_unknown and self._schema is not None and self._wants([name]):
            hint = (
                "It looks like an index. Leave it out, with index=False in pandas or "
                "row.names=FALSE in R"
            )
            raise ValidationError([Fault((name,), "a field", "a column without a name", hint)])

    def _check_last_row(self, block: Block, table: Table) -> None:
        if not (found := label_of_totals(table)):
            return
        column, total = found
        verdict = self._judge() if self._schema is not None else Verdict(False)
        if verdict.has_marks and not verdict.doubt:  # we may have written it, so it is data
            return
        # We quote such a label, to show that it is data.
        if not (self._header.authorship.is_possible and f'"{total}"'.encode() in block.text):
            read = functools.partial(self._cells.read_numbers, dtype=torch.float64)
            check_totals(column, (table for _, table in self._split()), read)

    def _judge(self) -> Verdict:
        return self._header.authorship.judge(
            self._reread(), lambda name: reads_only_text(self._specs.get(name))
        )

    def _look_ahead(self) -> Iterator[pa.Array]:
        for _, table in self._reread():
            yield from (cells for (name,), cells in table.columns.items() if name in self._numeric)

    def _reread(self) -> Iterator[tuple[Block, Table]]:
        with contextlib.suppress(FileFormatError), blaming(self._path):  # reading will come to it
            yield from self._split()

    def _split(self) -> Iterator[tuple[Block, Table]]:
        """Each block with the text of its cells. Only a file without rows has an empty one."""
        names, delimiter, top, is_spaced, _ = self._header
        has_rows = False
        for block in blocks_of(self._path, self._size, delimiter, top, is_spaced):
            found = block.columns(names)
            columns: dict[Path, pa.Array] = {
                (label(name, at),): cells
                for at, (name, cells) in enumerate(zip(names, found, strict=False))
                if name or not is_blank(cells).all()
            }
            count = len(found[0])
            table = Table(columns, count, RowLines(block, count, len(names)), is_text=True)
            if count:
                has_rows = True
                yield block, table
        if not has_rows:
            yield block, table
