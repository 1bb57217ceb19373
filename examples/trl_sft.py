"""Trains LoRA adapters for a small chat model with TRL's SFTTrainer, on full-width or quantised weights.

pip install . peft trl
python examples/trl_sft.py --bits 4 --chats my-chats.jsonl
"""

import argparse
from pydoc_data.topics import topics

import datasets
import imbrex
import peft
import torch
import transformers
import trl

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hugging Face name or a folder")
parser.add_argument("--chats", help='JSON lines, each with its "messages" (default: made from Python\'s help)')
parser.add_argument("--bits", type=int, choices=[4, 8], help="of the frozen weights (default: 32)")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--out", default="sft-adapters", help="where the adapters are saved")
args = parser.parse_args()

if args.chats:
    chats = datasets.Dataset.from_json(args.chats)
else:
    notes = [(name, part) for name, text in topics.items() for part in text.split("\n\n") if 150 < len(part) < 900]
    turns = [[("user", f"Tell me about {name} in Python."), ("assistant", part)] for name, part in notes]
    chats = datasets.Dataset.from_dict({"messages": [[{"role": r, "content": c} for r, c in chat] for chat in turns]})

model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

# The two lines that differ from plain TRL.
model = imbrex.quantize(model, bits=args.bits) if args.bits else model
model = imbrex.optimize(model, skip_padding=True, fuse_loss=True)

settings = trl.SFTConfig(args.out, max_steps=args.steps, learning_rate=5e-4, logging_steps=5, use_cpu=True)
adapters = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
trainer = trl.SFTTrainer(model, settings, train_dataset=chats, peft_config=adapters)
trainer.train()
trainer.save_model(args.out)
print(f"The adapters are in {args.out}, and load without imbrex.")
