"""Times an unedited command with and without `imbrex run`: `trl sft` with LoRA, or a sentence-transformers script.

The contestants take their steps in turn, on the same batches. Each waits whenever it has logged a step, so its
time has all that the trainer does. A name may end in :fp32 or :bf16, which says whether autocast is on.

python bench/unedited.py sft stock:bf16 stock:fp32 imbrex:bf16
python bench/unedited.py sentences stock:bf16 stock:fp32 imbrex:fp32 --steps 40
"""

import argparse
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

from sft import HELD_OUT, MODEL, WARM_UP, chats
from tables import print_table

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

# Every contestant gets this as its `sitecustomize`. A trainer prints each log as a dict.
WAIT_AFTER_LOGGING = """
import builtins, sys

def print_and_wait(*values, stock=print, turns=[], **options):
    stock(*values, **options | {"flush": True})
    if values and isinstance(values[0], dict):
        turns += [sys.stdin.readline() for _ in range(1 if turns else 2)]  # The first line was for the start.

builtins.print = print_and_wait
"""


def sentence_pairs() -> list[dict[str, str]]:
    paragraphs = dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    pairs = [pair for part in paragraphs for pair in pairwise(re.split(r"(?<=\.) ", part))]
    return [{"anchor": first, "positive": second} for first, second in pairs]


def prepare(job: str, folder: Path) -> list[str]:
    """Writes the job's data, and returns its command."""
    records, held_out = (chats(), HELD_OUT) if job == "sft" else (sentence_pairs(), 8 * HELD_OUT)
    random.Random(0).shuffle(records)
    for split, some in ("test", records[:held_out]), ("train", records[held_out:]):
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, some)))
    if job == "sft":
        adapters = "--use_peft --lora_target_modules all-linear --learning_rate 5e-4"
        return ["trl", "sft", "--model_name_or_path", MODEL, "--dataset_name", str(folder), *adapters.split()]
    batches = "--per_device_train_batch_size 32 --per_device_eval_batch_size 32"
    return [sys.executable, str(Path(__file__).with_name("train_sentences.py")), ENCODER, str(folder), *batches.split()]


class Contestant:
    def __init__(self, command: list[str]) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, **pipes, text=True, start_new_session=True)

    def run_until(self, logged: str) -> tuple[float, float]:
        """Lets it run until it logs a number of this name. Returns the seconds that this took, and the number."""
        time.sleep(0.25)  # The last contestant's threads are still spinning.
        start = time.perf_counter()
        print(file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if found := re.search(rf"'{logged}': '?([^',}}]+)", line):
                return time.perf_counter() - start, float(found[1])
        raise SystemExit(f"{self._process.args} ended before it logged {logged}")

    def end(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)


def main() -> None:
    names = [f"{kind}:{precision}" for kind in ("stock", "imbrex") for precision in ("bf16", "fp32")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["sft", "sentences"])
    parser.add_argument("contestants", nargs="+", choices=names)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--flags", default="--precision int8 --skip-padding", help="of imbrex run")
    parser.add_argument("--more", default="", help="arguments for the job, as in --more=--load_in_4bit")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        os.environ["HF_DATASETS_CACHE"] = f"{folder}/cache"
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (folder, os.environ.get("PYTHONPATH"))))
        Path(folder, "sitecustomize.py").write_text(WAIT_AFTER_LOGGING)
        (data := Path(folder, "data")).mkdir()
        command = prepare(args.job, data) + args.more.split()
        command += f"--use_cpu --output_dir {folder}/out --save_strategy no --disable_tqdm true".split()
        command += f"--max_steps {args.steps} --logging_steps 1 --eval_strategy steps --eval_steps {args.steps}".split()
        contestants = {}
        for name in args.contestants:
            launcher = [sys.executable, "-m", "imbrex", "run", *args.flags.split()] if "imbrex" in name else []
            contestants[name] = Contestant([*launcher, *command, "--bf16", str("bf16" in name)])
            stack.callback(contestants[name].end)
        for contestant in [*contestants.values()] * WARM_UP:
            contestant.run_until("loss")
        rounds = []
        for step in range(WARM_UP, args.steps):
            rounds.append({name: each.run_until("loss")[0] for name, each in contestants.items()})
            print(f"step {step + 1:3}", *(f"{seconds:9.3f} s" for seconds in rounds[-1].values()), file=sys.stderr)
        seconds = {name: median(each[name] for each in rounds) for name in contestants}
        rival = min([name for name in contestants if "stock" in name] or contestants, key=seconds.get)
        rows = [
            [
                name.replace(":bf16", ", bf16 autocast").replace(":", ", "),
                f"{seconds[name]:.2f}",
                f"{median(each[rival] / each[name] for each in rounds):.2f}x",
                f"{contestant.run_until('eval_loss')[1]:.3f}",
            ]
            for name, contestant in contestants.items()
        ]
        print_table(["Run", "Seconds a step", "Speed", "Held-out loss"], rows)


if __name__ == "__main__":
    main()
