"""Tokenises some of a user's texts or chats, for `imbrex check --texts`."""

import random
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from imbrex._cli.check.text_files import read_samples
from imbrex._cli.errors import UsageError, cause_of


def load_tokenizer(name: str) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # Each tokenizer raises its own kinds.
        raise UsageError(f"--texts needs the tokenizer of {name}, which cannot be loaded: {cause_of(error)}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # Transformers makes an empty one if the files are missing.
        raise UsageError(f"--texts needs a tokenizer, but {name} has none")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def tokenised(path: Path, tokenizer: Any, count: int, length: int) -> dict[str, Tensor]:
    """Tokenises a seeded draw of the file's samples. They repeat only if there are too few."""
    samples = read_samples(path)
    chosen = (random.Random(0).sample(samples, min(count, len(samples))) * count)[:count]
    if not tokenizer.chat_template and not all(isinstance(sample, str) for sample in chosen):
        raise UsageError(f"{path} has chats, but the model's tokenizer has no chat template")
    try:
        texts = [s if isinstance(s, str) else tokenizer.apply_chat_template(s, tokenize=False) for s in chosen]
        lengths = [len(ids) for ids in tokenizer(texts, verbose=False)["input_ids"]]
        tokens = tokenizer(texts, padding=True, truncation=True, max_length=length, return_tensors="pt")
    except Exception as error:  # A chat template may raise anything.
        raise UsageError(f"{path} cannot be tokenised: {cause_of(error)}") from error
    if cut := sum(whole > length for whole in lengths):
        print(f"{cut} of {count} texts were cut to {length} tokens. Set --length to your own limit.")
    return {key: tokens[key] for key in ("input_ids", "attention_mask")}
