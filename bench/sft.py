"""Times TRL's SFTTrainer at its defaults, with LoRA on a small chat model, for each contestant in its own process.

They take their steps in turn, through one epoch of the same batches. A name may end in any of :fp32, which turns TRL's
bf16 autocast off, :no-checkpointing, and :fuse-loss.

python bench/sft.py stock stock:fp32 imbrex
python bench/sft.py stock imbrex:fuse-loss imbrex:fuse-loss:no-checkpointing --save-chats chats.jsonl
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
BATCH = 8  # It is TRL's default.
KINDS = "stock", "bitsandbytes", "imbrex", "imbrex-8", "imbrex-4"
ENDINGS = "fp32", "no-checkpointing", "fuse-loss"


def chats() -> list[dict[str, Any]]:
    """Returns questions about Python, each answered by a paragraph of its built-in help."""
    notes = {part: topic for topic, text in topics.items() for part in text.split("\n\n") if 150 < len(part) < 900}
    talks = [[("user", f"Tell me about {topic} in Python."), ("assistant", part)] for part, topic in notes.items()]
    return [{"messages": [{"role": role, "content": content} for role, content in talk]} for talk in talks]


def load(contestant: str, fuse_loss: bool) -> Any:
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
    return imbrex.optimize(model.float(), compile=True, skip_padding=True, fuse_loss=fuse_loss)


def train(name: str, steps: int, chats_file: Path | None, referee: Connection) -> None:
    import datasets
    import peft
    import transformers
    import trl

    datasets.disable_progress_bars()
    transformers.set_seed(0)
    train_set, held_out = datasets.Dataset.from_list(chats()).train_test_split(HELD_OUT, seed=0).values()
    train_set = train_set.select(range(min(steps * BATCH, len(train_set))))
    if chats_file is not None:
        train_set.to_json(chats_file)
    contestant, *endings = name.split(":")
    changes = {"bf16": "fp32" not in endings, "activation_checkpointing": "no-checkpointing" not in endings}
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(folder, max_steps=steps, learning_rate=5e-4, use_cpu=True, **changes, **turns.QUIET)
        adapters = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
        model = load(contestant, fuse_loss="fuse-loss" in endings)
        trainer = trl.SFTTrainer(model, settings, None, train_set, held_out, peft_config=adapters)
        turns.train_in_turns(trainer, referee, lambda start, end: end - start)
        status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
        referee.recv()
        referee.send((int(status["VmHWM"].split()[0]) >> 10, trainer.evaluate()["eval_loss"]))


def contestant_name(text: str) -> str:
    kind, *endings = text.split(":")
    if kind not in KINDS or not set(endings) <= set(ENDINGS):
        raise argparse.ArgumentTypeError(f"{text} must be one of {KINDS}, with any endings of {ENDINGS}")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contestants", nargs="+", type=contestant_name, help=", ".join(KINDS))
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--save-chats", type=Path, metavar="FILE", help="write the epoch's chats, for imbrex check")
    args = parser.parse_args()

    contestants = {name: turns.start(train, name, args.steps, args.save_chats) for name in args.contestants}
    rounds = [{name: turn() for name, turn in contestants.items()} for _ in range(args.steps)]
    for name, turn in contestants.items():
        seconds, first = median(each[name] for each in rounds[WARM_UP:]), args.contestants[0]
        ratio, (peak, loss) = median(each[first] / each[name] for each in rounds[WARM_UP:]), turn()
        total = sum(each[name] for each in rounds)
        times = f"{seconds:6.2f} s a step {ratio:6.2f}x {total:6.1f} s in all"
        print(f"{name:34} {times} {peak:6} MB  held-out {loss:.4f}")


if __name__ == "__main__":
    main()
