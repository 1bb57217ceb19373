"""Fine-tunes a sentence-transformers model with its own trainer, on pairs of texts that belong together.

pip install . 'sentence-transformers[train]'
python examples/sentence_embeddings.py --pairs my-pairs.csv
"""

import argparse
import re
from itertools import pairwise
from pydoc_data.topics import topics

import datasets
import imbrex
import pandas
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a Hugging Face name or a folder")
parser.add_argument("--pairs", help="CSV with a header and two columns (default: adjacent sentences of Python's help)")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--out", default="sentence-model", help="where the model is saved")
args = parser.parse_args()

if args.pairs:
    pairs = datasets.Dataset.from_pandas(pandas.read_csv(args.pairs, dtype=str, keep_default_na=False))
else:
    paragraphs = [" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")]
    adjacent = [pair for part in paragraphs for pair in pairwise(re.split(r"(?<=\.) ", part))]
    pairs = datasets.Dataset.from_list([{"anchor": first, "positive": second} for first, second in adjacent])

model = SentenceTransformer(args.model, device="cpu")

# The one line that differs from plain sentence-transformers.
imbrex.optimize(model, skip_padding=True)

settings = SentenceTransformerTrainingArguments(
    args.out, max_steps=args.steps, per_device_train_batch_size=32, logging_steps=10, use_cpu=True
)
SentenceTransformerTrainer(model, settings, train_dataset=pairs, loss=MultipleNegativesRankingLoss(model)).train()
model.save_pretrained(args.out)
print(f"The model is in {args.out}, and loads without imbrex.")
