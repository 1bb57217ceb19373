"""Reads the manual's snippets, and stands tiny models in for the pretrained ones that they name."""

import re

import models
import transformers
from paths import PAGES, ROOT


def snippets(language):
    """Returns the blocks of each page that has some, by the page's path."""
    found = {page: re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S) for page in PAGES}
    return {page.relative_to(ROOT).as_posix(): blocks for page, blocks in found.items() if blocks}


def save_stand_ins(code):
    """Saves them in the working directory, since a folder of a model's name comes before the hub."""
    makers = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": lambda: models.llama(vocab_size=258)[0],
        "google/flan-t5-small": lambda: transformers.T5ForConditionalGeneration(
            transformers.T5Config(vocab_size=258, d_model=32, d_ff=64, num_layers=2, decoder_start_token_id=0)
        ),
        "google/vit-base-patch16-224": lambda: models.vit()[0],
        "sentence-transformers/all-MiniLM-L6-v2": lambda: transformers.BertModel(
            transformers.BertConfig(**models.SIZES, vocab_size=258)
        ),
    }
    for name, make in makers.items():
        if name in code:
            models.save_with_tokenizer(make(), name)
