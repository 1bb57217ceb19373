"""Reads a user's texts or chats, and tokenises some of them, for `imbrex check --texts`."""

import csv
import io
import json
import random
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from imbrex._cli.errors import UsageError, cause_of

_FIELDS = ("messages",), ("text",), ("prompt", "completion")  # as TRL names them
Sample = str | list[Any]  # a text, or the messages of a chat


def _json_lines(text: str) -> list[Any]:
    records = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not JSON: {error.msg}") from error
    return records


def _records(path: Path) -> list[Any]:
    text, suffix = path.read_text(encoding="utf-8-sig"), path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        return list(csv.DictReader(io.StringIO(text), dialect="excel" if suffix == ".csv" else "excel-tab"))
    if suffix in (".json", ".jsonl"):
        return list(json.loads(text)) if text.lstrip().startswith("[") else _json_lines(text)
    return text.split("\n")


def _sample(record: Any, number: int) -> Sample:
    if isinstance(record, str):
        return record
    for names in _FIELDS if isinstance(record, dict) else ():
        values = [record.get(name) for name in names]
        if all(isinstance(value, str) for value in values):
            return "".join(values)
        if all(isinstance(value, list) for value in values):
            return [message for value in values for message in value]
    found = {name: type(value).__name__ for name, value in record.items()} if isinstance(record, dict) else record
    raise ValueError(f'record {number} needs "text", "messages", or "prompt" and "completion", but is {found}')


def _samples(path: Path) -> list[Sample]:
    try:
        samples = [_sample(record, number) for number, record in enumerate(_records(path), 1)]
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not text in UTF-8. Save it as that") from error
    except (OSError, ValueError, csv.Error) as error:
        raise UsageError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from error
    if samples := [sample for sample in samples if (sample.strip() if isinstance(sample, str) else sample)]:
        return samples
    raise UsageError(f"{path} has no text")


def load_tokenizer(name: str) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # each tokenizer has its own kinds
        raise UsageError(f"--texts needs the tokenizer of {name}, which cannot be loaded: {cause_of(error)}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # Transformers makes an empty one if the files are missing
        raise UsageError(f"--texts needs a tokenizer, but {name} has none")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def tokenised(path: Path, tokenizer: Any, count: int, length: int) -> dict[str, Tensor]:
    """A seeded draw of the file's samples. They repeat only if there are too few."""
    samples = _samples(path)
    chosen = (random.Random(0).sample(samples, min(count, len(samples))) * count)[:count]
    if not tokenizer.chat_template and not all(isinstance(sample, str) for sample in chosen):
        raise UsageError(f"{path} has chats, but the model's tokenizer has no chat template")
    try:
        texts = [s if isinstance(s, str) else tokenizer.apply_chat_template(s, tokenize=False) for s in chosen]
        lengths = [len(ids) for ids in tokenizer(texts, verbose=False)["input_ids"]]
        tokens = tokenizer(texts, padding=True, truncation=True, max_length=length, return_tensors="pt")
    except Exception as error:  # a chat template may raise anything
        raise UsageError(f"{path} cannot be tokenised: {cause_of(error)}") from error
    if cut := sum(whole > length for whole in lengths):
        print(f"{cut} of {count} texts were cut to {length} tokens. Set --length to the limit that you train with.")
    return {key: tokens[key] for key in ("input_ids", "attention_mask")}
