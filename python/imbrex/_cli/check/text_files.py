"""Reads a user's file of texts or chats, for `imbrex check --texts`."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from imbrex._cli.errors import UsageError

Sample = str | list[dict[str, Any]]  # A sample is a text, or the messages of a chat.
_Records = Iterator[tuple[str, Any]]  # Each record comes with its place, such as "line 3".

_FIELDS = ("text",), ("prompt", "completion"), ("messages",)  # TRL gives them these names.
_WANTED = '"text", "messages", or "prompt" and "completion"'
_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t"}
_ONE_COLUMN = "\x1f"  # No text has this delimiter, so it keeps each line whole.
_QUOTING = 'Put such a text in double quotes, and write each quote inside it as ""'
_NOT_SPACE = re.compile(r"\S")
_CHAT_IN_A_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")


def _plain(name: str) -> str:
    return name.strip().lower()


def _json_records(text: str) -> _Records:
    """Yields the values that follow each other in the text, or the items of its one list."""
    values, end, decoder = [], 0, json.JSONDecoder()
    while start := _NOT_SPACE.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        values.append(value)
    records = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    return ((f"record {number}", record) for number, record in enumerate(records, 1))


def _table_records(text: str, delimiters: str) -> _Records:
    """Yields each row that is not blank, as pairs of a column's name and a cell."""
    # The sniffer sees only the header, since texts are full of commas and quotes.
    first_line = text.lstrip(" \n").partition("\n")[0]
    dialect = csv.Sniffer().sniff(first_line + _ONE_COLUMN, delimiters=delimiters + _ONE_COLUMN)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    rows = csv.reader(
        io.StringIO(text), delimiter=dialect.delimiter, skipinitialspace=dialect.skipinitialspace, strict=True
    )
    header: list[str] = []
    line = 1
    try:
        for row in rows:
            if not "".join(row).strip() or row == header:  # Joined files repeat their header.
                pass
            elif not header:
                _check_header(header := row)
            else:
                _check_row(row, header=header, line=line)
                yield f"line {line}", tuple(zip(header, row, strict=False))
            line = rows.line_num + 1
    except csv.Error as error:
        raise ValueError(f"a text on line {line} starts with a quote, but does not end at one. {_QUOTING}") from error


def _check_header(header: list[str]) -> None:
    if not any(set(names) <= set(map(_plain, header)) for names in _FIELDS):
        raise ValueError(f"its first line must name the columns, with {_WANTED} among them, but has {header}")


def _check_row(row: list[str], *, header: list[str], line: int) -> None:
    """Refuses a row in which a text that lacks its quotes may have been cut, or may have swallowed later rows."""
    if len(row) > len(header):
        cause = f"line {line} has {len(row)} cells, but the header is {header}"
        raise ValueError(f"{cause}. Does a text hold the delimiter? {_QUOTING}")
    first, *later = "\t".join(row).split("\n")
    if later and {part.count("\t") for part in (first, *later)} == {len(header) - 1} != {0}:
        raise ValueError(f"a quote on line {line} stays open over lines that look like rows. {_QUOTING}")


def _records(path: Path) -> _Records:
    text, suffix = path.read_text(encoding="utf-8-sig"), path.suffix.lower()
    if "\0" in text:  # UTF-16 can pass for UTF-8, with a zero beside each letter.
        raise ValueError("it has NUL characters, as UTF-16 and binary files do. Save it as text in UTF-8")
    if suffix in _DELIMITERS:
        return _table_records(text, _DELIMITERS[suffix])
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _json_records(text)
    return ((f"line {number}", line.rstrip()) for number, line in enumerate(text.split("\n"), 1))


def _field(pairs: tuple[tuple[str, Any], ...], name: str, place: str) -> Any:
    """Returns the value of that name, whatever its capitals and spaces, or None."""
    found = [value for key, value in pairs if _plain(key) == name]
    if len(found) > 1:
        raise ValueError(f'{place} has "{name}" more than once')
    value = found[0] if found else None
    if name != "text" and isinstance(value, str) and _CHAT_IN_A_CELL.match(value):
        try:
            return json.loads(value)
        except json.JSONDecodeError as error:
            raise ValueError(f'the chat in "{name}" of {place} is not JSON: {error.msg}') from error
    return value


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(message, dict) and message.get("role") for message in value)


def _sample(record: Any, place: str) -> Sample:
    if isinstance(record, str):
        return record
    pairs = tuple(record.items()) if isinstance(record, dict) else record if isinstance(record, tuple) else ()
    choices = [[_field(pairs, name, place) for name in names] for names in _FIELDS]
    for values in reversed(choices):
        if all(map(_is_chat, values)):
            return [message for value in values for message in value]
    for values in choices:
        if all(isinstance(value, str) for value in values):
            return "".join(values)
    found = {name: type(value).__name__ for name, value in pairs} or record
    hint = '. Each message of a chat needs a "role"' if any(isinstance(values[0], list) for values in choices) else ""
    raise ValueError(f"{place} needs {_WANTED}, but is {found}{hint}")


def read_samples(path: Path) -> list[Sample]:
    """Returns the file's samples that are not blank. Its suffix says what kind of file it is."""
    try:
        samples = [_sample(record, place) for place, record in _records(path)]
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not text in UTF-8. Save it as that") from error
    except json.JSONDecodeError as error:
        raise UsageError(f"{path} cannot be read: line {error.lineno} is not JSON: {error.msg}") from error
    except (OSError, ValueError, csv.Error) as error:
        raise UsageError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from error
    if samples := [sample for sample in samples if (sample.strip() if isinstance(sample, str) else sample)]:
        return samples
    raise UsageError(f"{path} has no text")
