"""Measures what int8 does to the perplexity of decoding with a KV cache, and what a long context does to its speed.

python bench/decoding.py perplexity [--text FILE] [--batch 8] [--bits 4]
python bench/decoding.py context [--contexts 8 2048] [--bits 4]
"""

import argparse
import copy
import math
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import imbrex
import torch
import torch.nn.functional as F
import transformers
from convergence import read_tokens
from torch import Tensor

PROMPT, NEW_TOKENS = 8, 32


def optimized(stock: Any, precision: str | None, bits: int | None = None) -> Any:
    model = imbrex.quantize(copy.deepcopy(stock), bits) if bits else copy.deepcopy(stock)
    return imbrex.optimize(model, compile=True, precision=precision)


def decoded_logits(model: Any, ids: Tensor) -> Tensor:
    """Feeds the tokens after the prompt one at a time, and returns the logits of those steps."""
    output, logits = model(ids[:, :PROMPT], use_cache=True), []
    for token in ids[:, PROMPT:].split(1, dim=1):
        output = model(token, past_key_values=output.past_key_values, use_cache=True)
        logits.append(output.logits)
    return torch.cat(logits, dim=1)


@torch.no_grad()
def perplexity(stock: Any, args: argparse.Namespace) -> None:
    """Compares decoding in int8 with stock in fp32, which gets the same logits from one call on each whole sequence."""
    tokens = read_tokens(args.model, args.text)
    if len(tokens) < args.sequences * args.length or args.length < PROMPT + 2:
        raise SystemExit(f"The text's {len(tokens):,} tokens must fill the sequences, each of at least {PROMPT + 2}")
    pieces = tokens.unfold(0, args.length, args.length)
    sequences = pieces[:: len(pieces) // args.sequences][: args.sequences]  # They come from all over the text.
    ours, sums = optimized(stock, "int8", args.bits), torch.zeros(4, dtype=torch.float64)
    for ids in sequences.split(args.batch):
        exact = stock(ids[:, :-1]).logits[:, PROMPT:].flatten(0, 1).log_softmax(-1)
        rounded = decoded_logits(ours, ids[:, :-1]).flatten(0, 1).log_softmax(-1)
        losses = [F.nll_loss(each, ids[:, PROMPT + 1 :].flatten(), reduction="sum") for each in (exact, rounded)]
        divergence = F.kl_div(rounded, exact, reduction="sum", log_target=True)
        sums += torch.stack([*losses, divergence, (exact.argmax(-1) == rounded.argmax(-1)).sum()])
    count = sequences[:, PROMPT + 1 :].numel()
    exact_loss, rounded_loss, divergence, same = (sums / count).tolist()
    in_fp32, in_int8 = math.exp(exact_loss), math.exp(rounded_loss)
    print(
        f"Perplexity of {count:,} tokens: {in_fp32:.3f} in fp32, {in_int8:.3f} in int8 ({in_int8 / in_fp32 - 1:+.2%})"
    )
    print(f"The KL divergence is {divergence:.1e} a token, and {same:.1%} of the likeliest tokens are the same")


def decoder(model: Any, context: int) -> Callable[[], float]:
    """Returns a function that generates after so many tokens, and gives its tokens a second from the first one on."""
    ids, cache = torch.randint(model.config.vocab_size, (1, context)), transformers.DynamicCache(config=model.config)

    def rate() -> float:
        times = []

        def note_time(_ids: Tensor, scores: Tensor) -> Tensor:
            times.append(time.perf_counter())
            return scores

        lengths = {"min_new_tokens": NEW_TOKENS + 1, "max_new_tokens": NEW_TOKENS + 1}
        inputs = {"attention_mask": torch.ones_like(ids), "past_key_values": cache}
        model.generate(ids, **inputs, **lengths, do_sample=False, logits_processor=[note_time])
        cache.crop(-NEW_TOKENS - 1)  # The next call goes on from the prompt, and has only its last token to compute.
        return NEW_TOKENS / (times[-1] - times[0])

    return rate


def context(stock: Any, args: argparse.Namespace) -> None:
    models = {"stock": stock, "imbrex": optimized(stock, None), "imbrex-int8": optimized(stock, "int8", args.bits)}
    decoders = {(name, length): decoder(models[name], length) for length in args.contexts for name in models}
    warm_up = 2  # These rounds fill the KV caches and trace the blocks.
    rounds = [{key: rate() for key, rate in decoders.items()} for _ in range(warm_up + args.rounds)][warm_up:]
    for name, length in decoders:
        rate = median(each[name, length] for each in rounds)
        ratio = median(each[name, length] / each["stock", length] for each in rounds)
        print(f"context {length:6,}  {name:12} {rate:8.1f} tokens/s {ratio:6.2f}x")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    common.add_argument("--bits", type=int, choices=[4, 8], help="also quantise the weights of the int8 model")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    jobs = parser.add_subparsers(required=True)
    of_text = jobs.add_parser("perplexity", parents=[common], help="of decoding in int8, beside fp32")
    of_text.add_argument("--text", type=Path, help="by default, Python's own reference manual")
    of_text.add_argument("--sequences", type=positive, default=16)
    of_text.add_argument("--length", type=positive, default=256)
    of_text.add_argument("--batch", type=positive, default=1, help="sequences that are decoded together")
    of_text.set_defaults(job=perplexity)
    of_speed = jobs.add_parser("context", parents=[common], help="tokens a second, without the prompt's time")
    of_speed.add_argument("--contexts", type=positive, nargs="+", default=[8, 2048])
    of_speed.add_argument("--rounds", type=positive, default=5)
    of_speed.set_defaults(job=context)
    args = parser.parse_args()
    args.job(transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32), args)


if __name__ == "__main__":
    main()
