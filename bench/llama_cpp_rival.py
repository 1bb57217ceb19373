"""Runs a Transformers Llama on llama.cpp, as the rival in `inference.py`."""

import ctypes
import logging
import tempfile
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch

FILE_TYPES = {"Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0}
MOST_SEQUENCES, MOST_TOKENS = 8, 512


def write_in_bfloat16(model: Any, path: Path) -> None:
    """Writes the weights without a tokenizer, since the benchmark passes token numbers."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = parameter.detach().float()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates adjacent features, and Transformers two halves.
            values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType.BF16 if values.dim() == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(values.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    def __init__(self, model: Any, weights: str) -> None:
        """`weights` is "bf16", or a type that llama.cpp's own quantiser then makes."""
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        llama_cpp.llama_backend_init()
        with tempfile.TemporaryDirectory() as folder:
            write_in_bfloat16(model, path := Path(folder, "bf16.gguf"))
            if weights in FILE_TYPES:
                source, path = path, path.with_stem(weights)
                recipe = llama_cpp.llama_model_quantize_default_params()
                recipe.ftype = FILE_TYPES[weights]
                llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(recipe))
            loaded = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        options = llama_cpp.llama_context_default_params()
        options.n_seq_max, options.n_ctx = MOST_SEQUENCES, MOST_SEQUENCES * MOST_TOKENS
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        self._context = llama_cpp.llama_init_from_model(loaded, options)
        self._batch = llama_cpp.llama_batch_init(MOST_TOKENS, 0, 1)
        self._words = model.config.vocab_size

    def _next_tokens(self, ids: np.ndarray, first_position: int) -> np.ndarray:
        batch, length = self._batch, ids.shape[1]
        batch.n_tokens = ids.size
        for slot, ((sequence, column), token) in enumerate(np.ndenumerate(ids)):
            batch.token[slot], batch.pos[slot] = token, first_position + column
            batch.n_seq_id[slot], batch.seq_id[slot][0] = 1, sequence
            batch.logits[slot] = column == length - 1
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (len(ids), self._words))
        return logits.argmax(1, keepdims=True)

    def generate(self, prompts: torch.Tensor, new_tokens: int) -> torch.Tensor:
        """Continues each prompt greedily, and returns the new tokens."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        tokens = [self._next_tokens(prompts.numpy(), first_position=0)]
        for position in range(prompts.shape[1], prompts.shape[1] + new_tokens - 1):
            tokens.append(self._next_tokens(tokens[-1], position))
        return torch.from_numpy(np.hstack(tokens))
