"""Joins the lines of a CSV or TSV row that has a line break between quotes.

The separator is not known, so a quote opens a field after any of the usual ones. Elsewhere, as in
`5" nail`, it is text.
"""

import io
import re
from collections.abc import Iterator

_OPENING = rb'(?:(?<![^,;\t|])|(?<=[,;] ))"'
# Without `|(?!)`, a possessive group before Python 3.11.5 keeps the text of its failed last try.
_QUOTED = rb'[^"]*+(?:""[^"]*+|(?!))*+"'
_NO_OPEN_FIELD = re.compile(
    rb'[^"]*+(?:(?:%b%b|(?!%b)")[^"]*+|(?!))*+' % (_OPENING, _QUOTED, _OPENING)
)
_TO_CLOSING_QUOTE = re.compile(_QUOTED)
_ANY_QUOTED = re.compile(rb'"[^"]*"')
_FIELD_END = re.compile(rb" *(?:[,;\t|]|\r?\Z)")
_WAY_OUT = "; if this file has no quoting, give it on standard input"


class QuoteError(Exception):
    """About the row after those that were given."""


def rows_of(runs: Iterator[list[bytes]], longest: int) -> Iterator[list[bytes]]:
    """The lines and the rows have no LF at their end."""
    started: io.BytesIO | None = None
    for lines in runs:
        rows = []
        try:
            for line in lines:
                if started is None:
                    if b'"' not in line or _NO_OPEN_FIELD.fullmatch(line):
                        rows.append(line)
                    else:
                        started = io.BytesIO()
                        started.write(line)
                    continue
                started.writelines((b"\n", line))
                if started.tell() - line.endswith(b"\r") > longest:
                    raise QuoteError(f"its quotes make a row of over {longest:,} bytes{_WAY_OUT}")
                if _ends_row(line):
                    rows.append(started.getvalue())
                    started = None
        except QuoteError:
            yield rows
            raise
        yield rows
    if started is not None:
        raise QuoteError(f"it opens a quote that is never closed{_WAY_OUT}")


def has_cr_between_rows(line: bytes) -> bool:
    closed = _NO_OPEN_FIELD.match(line)
    return bool(closed and b"\r" in _ANY_QUOTED.sub(b"", closed[0]).rstrip(b"\r"))


def _ends_row(line: bytes) -> bool:
    """Of a line that starts between quotes."""
    if not (closing := _TO_CLOSING_QUOTE.match(line)):
        return False
    if not _FIELD_END.match(line, closing.end()):
        raise QuoteError(f"it opens a quote that ends in the middle of a later field{_WAY_OUT}")
    return bool(_NO_OPEN_FIELD.fullmatch(line, closing.end()))
