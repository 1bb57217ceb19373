"""Times TRL's GRPOTrainer at its defaults, with LoRA and completions of 64 tokens, for each contestant in turn.

A name may end in :fp32, which turns TRL's bf16 autocast off. That is stock's faster setting on a CPU with no bf16
instructions, where its default takes minutes for a step. Speeds are against the first contestant.

python bench/grpo.py stock imbrex imbrex-int8
python bench/grpo.py stock:fp32 imbrex imbrex-int8 --steps 5
"""

import argparse
import tempfile
import time
from multiprocessing.connection import Connection
from statistics import median
from typing import Any

import turns

COMPLETION = 64


def train(name: str, model_name: str, steps: int, referee: Connection) -> None:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    contestant, _, in_float32 = name.partition(":")
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    if contestant != "stock":
        import imbrex

        imbrex.optimize(model, precision=contestant.partition("-")[2] or None)
    rewarded_at = []

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        """Rewards variety, so that the completions' rewards differ. TRL calls it as soon as generation has ended."""
        rewarded_at.append(time.perf_counter())
        return [len(set(ids)) / COMPLETION for ids in completion_ids]

    # Every prompt and every completion has the same length, so all steps are the same work.
    prompts = [{"prompt": [{"role": "user", "content": f"What is {number} + 17?"}]} for number in range(10, 100)]
    lengths = {"max_completion_length": COMPLETION, "generation_kwargs": {"min_new_tokens": COMPLETION}}
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.GRPOConfig(folder, max_steps=steps, use_cpu=True, bf16=not in_float32, **lengths, **turns.QUIET)
        adapters = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
        trainer = trl.GRPOTrainer(model, reward, settings, datasets.Dataset.from_list(prompts), peft_config=adapters)
        turns.train_in_turns(trainer, referee, lambda start, end: (end - start, rewarded_at[-1] - start))


def main() -> None:
    kinds = "stock", "imbrex", "imbrex-int8"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contestants", nargs="+", choices=[kind + end for kind in kinds for end in ("", ":fp32")])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3, help="that are timed (default: 3)")
    parser.add_argument("--warm-up", type=int, default=4, help="steps in which imbrex traces the blocks (default: 4)")
    parser.add_argument("--stock-warm-up", type=int, default=1, help="the same for stock (default: 1)")
    args = parser.parse_args()
    if args.steps < 1 or min(args.warm_up, args.stock_warm_up) < 0:
        parser.error("--steps must be at least 1, and a warm-up at least 0")

    contestants = {}
    for name in dict.fromkeys(args.contestants):
        warm_up = args.stock_warm_up if name.startswith("stock") else args.warm_up
        contestants[name] = turn = turns.start(train, name, args.model, warm_up + args.steps)
        print(f"{name:18} warm-up:", *(f"{turn()[0]:.1f} s" for _ in range(warm_up)), flush=True)
    rounds = [{name: turn() for name, turn in contestants.items()} for _ in range(args.steps)]
    for name in contestants:
        seconds, generation = (median(each[name][part] for each in rounds) for part in range(2))
        ratio = median(each[args.contestants[0]][0] / each[name][0] for each in rounds)
        print(f"{name:18} {seconds:7.2f} s a step {ratio:6.2f}x, of which generation takes {generation:.2f} s")


if __name__ == "__main__":
    main()
