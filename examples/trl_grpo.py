"""Teaches a small chat model to add, with TRL's GRPOTrainer and LoRA adapters.

In each step the model writes eight answers to one question. GRPO then moves it towards those that scored above the
rest, so it needs a way to check an answer, and no example of a good one.

pip install . peft trl
python examples/trl_grpo.py --precision int8
"""

import argparse
import re

import datasets
import imbrex
import peft
import torch
import transformers
import trl

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hugging Face name or a folder")
parser.add_argument("--precision", choices=["highest", "high", "int8"], help="of imbrex's matmuls")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--out", default="grpo-adapters", help="where the adapters are saved")
args = parser.parse_args()

questions = datasets.Dataset.from_list(
    [
        {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)}
        for a in range(2, 20)
        for b in range(2, 20)
    ]
)


def reward(completions: list[list[dict[str, str]]], answer: list[str], **_: object) -> list[float]:
    """Gives a point if a completion's last number is the answer, and takes a little off for each character."""
    texts = [messages[0]["content"] for messages in completions]
    return [
        (re.findall(r"\d+", text)[-1:] == [right]) - len(text) / 1000 for text, right in zip(texts, answer, strict=True)
    ]


model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

# The one line that differs from plain TRL. It covers both the generation and the training.
model = imbrex.optimize(model, precision=args.precision)

settings = trl.GRPOConfig(
    args.out, max_steps=args.steps, max_completion_length=64, learning_rate=2e-4, logging_steps=5, use_cpu=True
)
adapters = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
trainer = trl.GRPOTrainer(model, reward, settings, train_dataset=questions, peft_config=adapters)
trainer.train()
trainer.save_model(args.out)
print(f"The adapters are in {args.out}, and load without imbrex.")
