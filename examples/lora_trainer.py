"""Trains LoRA adapters for a small pretrained language model, with the Hugging Face Trainer.

pip install '.[train]' accelerate peft
python examples/lora_trainer.py --text my-notes.txt
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import imbrex
import peft
import torch
import transformers

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name or a folder")
parser.add_argument("--text", type=Path, help="UTF-8, with blank lines between paragraphs (default: Python's help)")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--out", default="lora-adapters", help="where the adapters are saved")
args = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n\n".join(topics.values())
paragraphs = [tokenizer(part, truncation=True, max_length=128) for part in text.split("\n\n") if len(part.split()) > 9]
if not paragraphs:
    parser.error(f"{args.text} has no paragraph of ten words or more")

base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))

# The one line that differs from plain Transformers. With `fuse_loss`, training never holds all the logits.
imbrex.optimize(model, fuse_loss=True)

settings = transformers.TrainingArguments(
    args.out, max_steps=args.steps, learning_rate=1e-3, logging_steps=5, save_strategy="no", use_cpu=True
)
collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
with imbrex.profile() as profile:
    transformers.Trainer(model, settings, data_collator=collator, train_dataset=paragraphs).train()
print(profile)
model.save_pretrained(args.out)
print(f"The adapters are in {args.out}, and load without imbrex.")
