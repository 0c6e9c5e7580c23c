"""llama.cpp through its C API, so that only the decode loop itself is Python."""

import ctypes
import os
from time import perf_counter
from typing import NamedTuple

import llama_cpp
import numpy as np

from tools.bench.implementations import PreparedBenchmark

llama_cpp._logger.set_verbose(False)
llama_cpp.llama_backend_init()


class _GenerationResult(NamedTuple):
    first_sequence_ids: list[float]
    seconds: float


class _LlamaContext:
    def __init__(self, gguf_path: str, batch_size: int, max_length: int) -> None:
        model_params = llama_cpp.llama_model_default_params()
        self.model = llama_cpp.llama_model_load_from_file(gguf_path.encode(), model_params)
        params = llama_cpp.llama_context_default_params()
        params.n_threads = params.n_threads_batch = int(os.environ["OMP_NUM_THREADS"])
        params.n_ctx, params.n_seq_max = batch_size * max_length, batch_size
        self.handle = llama_cpp.llama_init_from_model(self.model, params)
        self.batch = llama_cpp.llama_batch_init(batch_size * max_length, 0, 1)
        vocab = llama_cpp.llama_model_get_vocab(self.model)
        self.vocab_size = llama_cpp.llama_vocab_n_tokens(vocab)

    def run_forward(self, ids: list[list[int]], past_length: int, all_logits: bool = False) -> None:
        if not past_length:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.handle), False)
        batch, seq_len = self.batch, len(ids[0])
        batch.n_tokens = len(ids) * seq_len
        for i in range(batch.n_tokens):
            row, offset = divmod(i, seq_len)
            batch.token[i], batch.pos[i] = ids[row][offset], past_length + offset
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, row
            batch.logits[i] = all_logits or offset == seq_len - 1
        if status := llama_cpp.llama_decode(self.handle, batch):
            raise RuntimeError(f"llama_decode returned {status}")

    def get_logits(self, index: int) -> np.ndarray:
        pointer = llama_cpp.llama_get_logits_ith(self.handle, index)
        return np.ctypeslib.as_array(pointer, [self.vocab_size])


def prepare_generation(
    gguf_path: str,
    prompt_ids: list[list[int]],
    max_new_tokens: int,
    top_p: float | None = None,
    exclude_prefill: bool = False,
    output_length: int = 3,
) -> PreparedBenchmark:
    """The output is the first `output_length` greedy tokens of the first prompt."""
    context = _LlamaContext(gguf_path, len(prompt_ids), len(prompt_ids[0]) + max(max_new_tokens, 3))
    sampler = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    llama_cpp.llama_sampler_chain_add(sampler, llama_cpp.llama_sampler_init_top_p(top_p or 1, 1))
    llama_cpp.llama_sampler_chain_add(sampler, llama_cpp.llama_sampler_init_dist(0))

    def generate_tokens(token_count: int, is_greedy: bool) -> _GenerationResult:
        ids, past_length, start = prompt_ids, 0, perf_counter()
        first_sequence_ids: list[float] = []
        for _ in range(token_count):
            context.run_forward(ids, past_length)
            last_indices = [(row + 1) * len(ids[0]) - 1 for row in range(len(ids))]
            past_length += len(ids[0])
            if is_greedy:
                ids = [[int(context.get_logits(i).argmax())] for i in last_indices]
            else:
                sample_token = llama_cpp.llama_sampler_sample
                ids = [[sample_token(sampler, context.handle, i)] for i in last_indices]
            if exclude_prefill and not first_sequence_ids:
                start = perf_counter()
            first_sequence_ids += ids[0]
        return _GenerationResult(first_sequence_ids, perf_counter() - start)

    return PreparedBenchmark(
        generate_tokens(output_length, is_greedy=True).first_sequence_ids,
        lambda: generate_tokens(max_new_tokens, is_greedy=top_p is None).seconds,
    )


def quantize_model(gguf_path: str, output_path: str) -> PreparedBenchmark:
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0
    paths = gguf_path.encode(), output_path.encode()
    if status := llama_cpp.llama_model_quantize(*paths, ctypes.byref(params)):
        raise RuntimeError(f"llama_model_quantize returned {status}")
    return PreparedBenchmark([])


def save_logits(gguf_path: str, ids: list[int], output_path: str) -> PreparedBenchmark:
    context = _LlamaContext(gguf_path, 1, len(ids))
    context.run_forward([ids], 0, all_logits=True)
    np.save(output_path, [context.get_logits(index) for index in range(len(ids))])
    return PreparedBenchmark([])
