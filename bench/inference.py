"""Times generation beside llama.cpp, or encoding beside ONNX Runtime, on pretrained models.

pip install gguf llama-cpp-python onnxruntime    # The second compiles llama.cpp for this CPU.
python bench/inference.py generation
python bench/inference.py encoding

Each contestant has a process of its own, and they take turns. imbrex is called as a user calls it.
"""

import argparse
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import torch
import transformers
import turns
from sft import MODEL
from tables import print_table
from unedited import ENCODER

Jobs = dict[str, tuple[int, Callable[[], object]]]  # A job gets through so many tokens or sentences.
TEXT = " ".join("".join(topics.values()).split())
WARM_UP_SECONDS = 12  # In this time imbrex traces the model by itself.
TURN_SECONDS = 0.3

# Each row has a format of the weights, and what the rival calls that.
FORMATS = {
    "generation": {"bf16": "bf16", "8 bits": "Q8_0", "4 bits": "Q4_0"},
    "encoding": {"fp32": "onnx/model.onnx", "8 bits": "onnx/model_quantized.onnx"},
}
RIVALS = {"generation": "llama.cpp", "encoding": "ONNX Runtime"}


def prepared(model: Any, who: str, weights: str) -> Any:
    model.to(torch.bfloat16 if weights == "bf16" else torch.float32)
    if who != "imbrex":
        return model
    import imbrex

    if weights == "4 bits":
        imbrex.quantize(model, bits=4)
    return imbrex.optimize(model, precision="int8" if weights.endswith("bits") else None)


def generation(who: str, weights: str) -> Jobs:
    model = prepared(transformers.AutoModelForCausalLM.from_pretrained(MODEL), who, weights)
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT[:5000]).input_ids)

    def generate(prompts: torch.Tensor, new_tokens: int) -> object:
        lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
        return model.generate(prompts, attention_mask=torch.ones_like(prompts), **lengths, do_sample=False)

    if who == "rival":
        from llama_cpp_rival import LlamaCpp

        generate = LlamaCpp(model, FORMATS["generation"][weights]).generate
    return {
        "One sequence": (48, partial(generate, ids[None, :8], 48)),
        "Eight sequences": (8 * 32, partial(generate, ids[:64].view(8, 8), 32)),
        "A prompt of 512": (512, partial(generate, ids[None, :512], 1)),
    }


def encoding(who: str, weights: str) -> Jobs:
    """`SentenceTransformer.encode` sorts its texts, so the sentences of a batch have like lengths."""
    sentences = [each for each in re.split(r"(?<=\.) ", TEXT) if 160 <= len(each) < 180][:32]
    batch = transformers.AutoTokenizer.from_pretrained(ENCODER)(sentences, padding=True, return_tensors="pt")
    if who == "rival":
        import huggingface_hub
        import onnxruntime

        file = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", FORMATS["encoding"][weights])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        arrays = {name: tensor.numpy() for name, tensor in batch.items()}
        run = partial(onnxruntime.InferenceSession(file, options).run, None, arrays)
    else:
        run = partial(prepared(transformers.AutoModel.from_pretrained(ENCODER), who, weights), **batch)

    @torch.inference_mode()
    def encode() -> object:
        return (torch.as_tensor(run()[0]) * batch.attention_mask[..., None]).sum(1)

    return {"32 sentences": (len(sentences), encode)}


def rate_of(count: int, job: Callable[[], object]) -> float:
    start, done = time.perf_counter(), 0
    while time.perf_counter() < start + TURN_SECONDS:
        job()
        done += count
    return done / (time.perf_counter() - start)


def compete(kind: str, who: str, weights: str, referee: Connection) -> None:
    jobs = {"generation": generation, "encoding": encoding}[kind](who, weights)
    ready = time.perf_counter() + WARM_UP_SECONDS * (who == "imbrex")
    with suppress(EOFError):  # The referee has ended.
        while True:
            rates = {name: rate_of(*job) for name, job in jobs.items()}
            if time.perf_counter() > ready:
                referee.send(rates)
                referee.recv()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=FORMATS)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    entries = [("stock", "fp32"), ("stock", "bf16")]
    entries += [(who, weights) for weights in FORMATS[args.kind] for who in ("rival", "imbrex")]
    contestants = {entry: turns.start(compete, args.kind, *entry) for entry in entries}
    rounds = [{entry: turn() for entry, turn in contestants.items()} for _ in range(args.rounds)]

    def rate(job: str, who: str, weights: str) -> float:
        return median(each[who, weights][job] for each in rounds)

    rows = []
    for job in rounds[0]["stock", "fp32"]:
        stock = max(rate(job, "stock", weights) for weights in ("fp32", "bf16"))
        for weights in FORMATS[args.kind]:
            ratio = median(each["imbrex", weights][job] / each["rival", weights][job] for each in rounds)
            rates = stock, rate(job, "rival", weights), rate(job, "imbrex", weights)
            rows.append([job, weights, *(f"{each:,.0f}" for each in rates), f"{ratio:.2f}x"])
    rival = RIVALS[args.kind]
    print_table(["Job", "Weights", "Stock at its best", rival, "imbrex", f"Beside {rival}"], rows)


if __name__ == "__main__":
    main()
