"""Tokenises some of a user's texts or chats for `imbrex check --texts`, and picks batches that stand for an epoch."""

import heapq
import random
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import transformers
from torch import Tensor

from imbrex._cli.check.text_files import Sample, read_samples
from imbrex._cli.errors import UsageError, cause_of

_MOST_TOKENISED = 2000  # So many samples stand for a larger file.
_LONGEST_TOKENISED = 16  # The most tokens are looked for among so many samples with the most characters.
_DRAWS = 500

Inputs = dict[str, Tensor]


@dataclass(frozen=True)
class TextBatches:
    typical: Inputs  # Its length and its share of padding are close to an epoch's means.
    longest: Inputs  # It has the longest text, and so sets the peak memory.
    samples: int  # The file has so many.


def load_tokenizer(name: str) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # Each tokenizer raises its own kinds.
        raise UsageError(f"--texts needs the tokenizer of {name}, which cannot be loaded: {cause_of(error)}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # Transformers makes an empty one if the files are missing.
        raise UsageError(f"--texts needs a tokenizer, but {name} has none")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def _token_ids(samples: list[Sample], path: Path, tokenizer: Any, length: int) -> list[list[int]]:
    """Returns the tokens of each sample, cut to `length`."""
    if not tokenizer.chat_template and not all(isinstance(sample, str) for sample in samples):
        raise UsageError(f"{path} has chats, but the model's tokenizer has no chat template")
    try:
        texts = [s if isinstance(s, str) else tokenizer.apply_chat_template(s, tokenize=False) for s in samples]
        lengths = [len(ids) for ids in tokenizer(texts, verbose=False)["input_ids"]]
        rows: list[list[int]] = tokenizer(texts, truncation=True, max_length=length)["input_ids"]
    except Exception as error:  # A chat template may raise anything.
        raise UsageError(f"{path} cannot be tokenised: {cause_of(error)}") from error
    if cut := sum(whole > length for whole in lengths):
        print(f"{cut} of {len(texts)} texts were cut to {length} tokens. Set --length to your own limit.")
    return rows


def _tokens_in(batch: list[list[int]]) -> int:
    return sum(map(len, batch))


def _typical(batches: list[list[list[int]]]) -> list[list[int]]:
    """Returns the batch whose padded length and whose number of real tokens are nearest to the means."""
    width, tokens = mean(max(map(len, batch)) for batch in batches), mean(map(_tokens_in, batches))
    return min(batches, key=lambda b: abs(max(map(len, b)) - width) * tokens + abs(_tokens_in(b) - tokens) * width)


def tokenised(path: Path, tokenizer: Any, count: int, length: int) -> TextBatches:
    """Picks from seeded draws of `count` samples. A sample repeats in a batch only if there are too few."""
    samples, generator = read_samples(path), random.Random(0)
    drawn = generator.sample(samples, min(_MOST_TOKENISED, len(samples)))
    longest = heapq.nlargest(_LONGEST_TOKENISED * (len(drawn) < len(samples)), samples, key=lambda s: len(str(s)))
    rows = _token_ids(drawn + longest, path, tokenizer, length)
    usual_rows = rows[: len(drawn)]
    batches = [(generator.sample(usual_rows, min(count, len(drawn))) * count)[:count] for _ in range(_DRAWS)]
    fullest = max(batches[: max(1, len(samples) // count)], key=_tokens_in)
    typical_inputs, longest_inputs = (
        dict(tokenizer.pad({"input_ids": batch}, return_attention_mask=True, return_tensors="pt"))
        for batch in (_typical(batches), [*sorted(fullest, key=len)[:-1], max(rows, key=len)])
    )
    return TextBatches(typical_inputs, longest_inputs, len(samples))
