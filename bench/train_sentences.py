"""Trains a sentence-transformers model on pairs of texts. It knows nothing of imbrex, and `unedited.py` times it.

python bench/train_sentences.py MODEL FOLDER_OF_PAIRS [ARGUMENTS OF THE TRAINER]
"""

import sys

import datasets
import transformers
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

name, folder, *arguments = sys.argv[1:]
(settings,) = transformers.HfArgumentParser(SentenceTransformerTrainingArguments).parse_args_into_dataclasses(arguments)
model, pairs = SentenceTransformer(name, device="cpu"), datasets.load_dataset(folder)
SentenceTransformerTrainer(model, settings, pairs["train"], pairs["test"], MultipleNegativesRankingLoss(model)).train()
