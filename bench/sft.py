"""Times TRL's SFTTrainer at its defaults, with LoRA on a small chat model, for each contestant in its own process.

They take their steps in turn, on the same batches. A name may end in :fp32, which turns TRL's bf16 autocast off.

python bench/sft.py stock stock:fp32 imbrex
python bench/sft.py bitsandbytes bitsandbytes:fp32 imbrex-4 --steps 30
"""

import argparse
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import turns

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARM_UP = 2  # steps, since a second length traces the blocks again
HELD_OUT = 32


def chats() -> list[dict[str, Any]]:
    """Returns questions about Python, each answered by a paragraph of its built-in help."""
    notes = {part: topic for topic, text in topics.items() for part in text.split("\n\n") if 150 < len(part) < 900}
    talks = [[("user", f"Tell me about {topic} in Python."), ("assistant", part)] for part, topic in notes.items()]
    return [{"messages": [{"role": role, "content": content} for role, content in talk]} for talk in talks]


def load(contestant: str) -> Any:
    import torch
    import transformers

    from_pretrained = transformers.AutoModelForCausalLM.from_pretrained
    if contestant == "bitsandbytes":
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        return from_pretrained(MODEL, dtype=torch.float32, quantization_config=config, device_map="cpu")
    if contestant == "stock":
        return from_pretrained(MODEL, dtype=torch.float32)
    import imbrex

    bits = int(contestant.partition("-")[2] or 0)
    model = imbrex.quantize(from_pretrained(MODEL), bits) if bits else from_pretrained(MODEL)
    return imbrex.optimize(model.float(), compile=True, skip_padding=True)


def train(name: str, steps: int, referee: Connection) -> None:
    import datasets
    import peft
    import transformers
    import trl

    datasets.disable_progress_bars()
    transformers.set_seed(0)
    train_set, held_out = datasets.Dataset.from_list(chats()).train_test_split(HELD_OUT, seed=0).values()
    contestant, _, precision = name.partition(":")
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(
            folder, max_steps=steps, learning_rate=5e-4, use_cpu=True, bf16=not precision, **turns.QUIET
        )
        adapters = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
        trainer = trl.SFTTrainer(load(contestant), settings, None, train_set, held_out, peft_config=adapters)
        turns.train_in_turns(trainer, referee, lambda start, end: end - start)
        status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
        referee.recv()
        referee.send((int(status["VmHWM"].split()[0]) >> 10, trainer.evaluate()["eval_loss"]))


def main() -> None:
    kinds = "stock", "bitsandbytes", "imbrex", "imbrex-8", "imbrex-4"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contestants", nargs="+", choices=[kind + end for kind in kinds for end in ("", ":fp32")])
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()

    contestants = {name: turns.start(train, name, args.steps) for name in args.contestants}
    rounds = [{name: turn() for name, turn in contestants.items()} for _ in range(args.steps)]
    for name, turn in contestants.items():
        seconds, first = median(each[name] for each in rounds[WARM_UP:]), args.contestants[0]
        ratio, (peak, loss) = median(each[first] / each[name] for each in rounds[WARM_UP:]), turn()
        total = sum(each[name] for each in rounds)
        print(f"{name:18} {seconds:6.2f} s a step {ratio:6.2f}x {total:6.1f} s in all {peak:6} MB  held-out {loss:.4f}")


if __name__ == "__main__":
    main()
