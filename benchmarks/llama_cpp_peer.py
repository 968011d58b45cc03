"""Ungated llama.cpp, as a peer to time against. `make llama-cpp` builds it and converts the models.

It runs in a process of its own, which never imports torch: two OpenMP runtimes in one would slow each other.
"""

import contextlib
import functools
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

FOLDER = Path(__file__).parents[1] / ".llama-cpp"
_CONTEXT = 512  # Room for a one-tile prompt and its answer.
_TRIAL_TOKENS = 16


class Answer(NamedTuple):
    tokens: list[int]
    per_token: float  # Seconds for each token after the first.


def gguf_path(checkpoint, weight_type):
    return FOLDER / "models" / f"{Path(checkpoint).name}-{weight_type}.gguf"


class Peer:
    """Greedy decoding from a prompt's input embeddings [token, hidden size], as an fp32 array."""

    def __init__(self, process, path, threads):
        self._process, self._path, self._threads = process, path, threads
        self.flash_attention = True

    def answer(self, embeddings, count):
        settings = self._path, self._threads, self.flash_attention
        return self._process.submit(_answer, *settings, embeddings, count).result()

    def tune(self, embeddings):
        """Turn flash attention on or off, whichever is faster on this processor. This also warms it up."""
        trials = []
        for self.flash_attention in (True, False) * 2:
            trials.append((self.answer(embeddings, _TRIAL_TOKENS).per_token, self.flash_attention))
        _, self.flash_attention = min(trials)


@contextlib.contextmanager
def running(path, threads):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield Peer(process, path, threads)


@functools.cache
def _bindings():
    os.environ["LLAMA_CPP_LIB_PATH"] = str(FOLDER / "build" / "bin")
    sys.path += [str(FOLDER / "source"), str(FOLDER / "packages")]
    import llama_cpp

    llama_cpp._logger.set_verbose(False)
    llama_cpp.llama_backend_init()
    return llama_cpp


@functools.cache
def _model(path):
    """With the default settings, which repack the weights where the processor has a kernel for that."""
    llama = _bindings()
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    if not model:
        raise RuntimeError(f"llama.cpp cannot load {path}.")
    return model


@functools.cache
def _context(path, threads, flash_attention):
    llama = _bindings()
    settings = llama.llama_context_default_params()
    settings.n_ctx = _CONTEXT
    settings.n_threads = settings.n_threads_batch = threads
    settings.flash_attn_type = (
        llama.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash_attention else llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
    )
    return llama.llama_init_from_model(_model(path), settings)


def _answer(path, threads, flash_attention, embeddings, count):
    llama, context = _bindings(), _context(path, threads, flash_attention)
    vocabulary_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(_model(path)))

    def next_token(batch):
        if status := llama.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}.")
        logits = llama.llama_get_logits_ith(context, -1)
        return int(np.ctypeslib.as_array(logits, (vocabulary_size,)).argmax())

    # A batch that gives no positions continues the cache, and gets its last row's logits.
    llama.llama_memory_clear(llama.llama_get_memory(context), True)
    prompt = llama.llama_batch(n_tokens=len(embeddings), embd=np.ctypeslib.as_ctypes(embeddings.ravel()))
    step = llama.llama_batch(n_tokens=1, token=(llama.llama_token * 1)())
    tokens = [next_token(prompt)]
    start = time.perf_counter()
    for _ in range(count - 1):
        step.token[0] = tokens[-1]
        tokens.append(next_token(step))
    return Answer(tokens, (time.perf_counter() - start) / (count - 1))


def convert(checkpoint):
    """Write its language model in bf16 with llama.cpp's converter, and quantise that with llama.cpp."""
    from transformers.utils import cached_file

    llama, bf16 = _bindings(), gguf_path(checkpoint, "bf16")
    bf16.parent.mkdir(exist_ok=True)
    converter = FOLDER / "source" / "vendor" / "llama.cpp" / "convert_hf_to_gguf.py"
    folder = Path(cached_file(checkpoint, "config.json")).parent
    subprocess.run(
        [sys.executable, converter, folder, "--outtype", "bf16", "--outfile", bf16],
        env=os.environ | {"PYTHONPATH": str(FOLDER / "packages")},
        check=True,
    )
    for weight_type in ("Q8_0", "Q4_0"):
        settings = llama.llama_model_quantize_default_params()
        settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{weight_type}")
        if llama.llama_model_quantize(bytes(bf16), bytes(gguf_path(checkpoint, weight_type)), settings):
            raise RuntimeError(f"llama.cpp cannot quantise {bf16} to {weight_type}.")


def main():
    from benchmarks import workload

    for checkpoint in workload.MODELS.values():
        workload.load(checkpoint, "auto")  # Downloads the files that the converter reads.
        convert(checkpoint)


if __name__ == "__main__":
    main()
