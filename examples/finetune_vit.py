"""Fine-tunes a pretrained Vision Transformer on scikit-learn's handwritten digits.

pip install '.[train]'
python examples/finetune_vit.py
"""

import argparse
import time

import imbrex
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from transformers import AutoModelForImageClassification

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="google/vit-base-patch16-224", help="a Hugging Face name or a folder")
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()

torch.manual_seed(0)
model = AutoModelForImageClassification.from_pretrained(args.model, num_labels=10, ignore_mismatched_sizes=True)

# These two lines are all that differs from plain PyTorch.
imbrex.optimize(model)
optimizer = imbrex.optim.AdamW(model.parameters(), lr=1e-4)

digits = load_digits()
images, labels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 1, torch.tensor(digits.target)
held_out, training = torch.randperm(len(labels)).tensor_split([100])


def pixels(rows: torch.Tensor) -> torch.Tensor:
    return F.interpolate(images[rows], model.config.image_size, mode="bilinear").expand(-1, 3, -1, -1)


model.train()
for step in range(1, args.steps + 1):
    start, rows = time.perf_counter(), training[torch.randint(len(training), (8,))]
    optimizer.zero_grad()
    loss = model(pixels(rows), labels=labels[rows]).loss
    loss.backward()
    optimizer.step()
    print(f"step {step:3}  loss {loss.item():.3f}  {time.perf_counter() - start:.1f} s", flush=True)

model.eval()
with torch.no_grad():
    guesses = torch.cat([model(pixels(rows)).logits.argmax(1) for rows in held_out.split(10)])
print(f"accuracy on {len(held_out)} other images: {(guesses == labels[held_out]).float().mean():.0%}")
