"""One engine with one model, which runs each workload that it reads and prints its rates.

usage: contestants.py kerf BUNDLE THREADS
       contestants.py transformers FOLDER|CONFIG.json DTYPE THREADS
       contestants.py llama GGUF THREADS

A line of input is [prompt, generate, batch]. A line of output is [prefill, decode], in tokens/s.
"""

import json
import os
import sys
import time

# A benchmark repeats its prompts, and random weights repeat their tokens.
PLAIN = dict(prefix_cache=False, speculate="off", timed_chunks=False)


def workloads(version=None):
    print(json.dumps({"version": version}), flush=True)
    return map(json.loads, sys.stdin)


def answer(prefill, decode):
    print(json.dumps([prefill, decode]), flush=True)


def prompt_of(length, seed=0):
    return [(seed + 1 + 37 * index) % 30000 for index in range(length)]


def time_steps(work, step):
    """`step` takes tokens, and whether they start a request, and returns the likeliest next."""
    prompt, generate, _ = work
    start = time.perf_counter()
    token = step(prompt_of(prompt), True)
    middle = time.perf_counter()
    for _ in range(generate):
        token = step([token], False)
    return prompt / (middle - start), generate / (time.perf_counter() - middle)


def run_kerf(bundle, threads):
    import kerf

    with kerf.load(bundle, threads=int(threads), max_batch=16, **PLAIN) as engine:
        if engine.rank != 0:
            engine.serve()
            return
        for prompt, generate, batch in workloads():
            # The last to start is timed, and the others go on until it ends.
            *others, timed = [
                engine.submit(prompt_of(prompt, ahead), max_new_tokens=generate + 1 + ahead,
                              ignore_eos=True)
                for ahead in reversed(range(batch))
            ]  # fmt: skip
            for request in [timed, *others]:
                request.wait()
            first, last = timed.timing()
            answer(batch * prompt / first, batch * generate / (last - first))


def run_transformers(folder, dtype, threads):
    import torch
    import transformers

    torch.set_num_threads(int(threads))
    is_split = "RANK" in os.environ
    factory, dtype = transformers.AutoModelForCausalLM, getattr(torch, dtype)
    if folder.endswith(".json"):
        model = factory.from_config(
            transformers.AutoConfig.from_pretrained(folder), dtype=dtype
        ).eval()
    else:
        model = factory.from_pretrained(
            folder, dtype=dtype, **{"tp_plan": "auto"} if is_split else {}
        )
    cache = None

    @torch.no_grad()
    def step(tokens, is_new):
        nonlocal cache
        output = model(torch.tensor([tokens]), past_key_values=None if is_new else cache,
                       logits_to_keep=1)  # fmt: skip
        cache = output.past_key_values
        return int(output.logits[0, -1].argmax())

    step(prompt_of(2), True)
    leads = os.environ.get("RANK", "0") == "0"
    given = workloads(f"transformers {transformers.__version__}") if leads else iter(())
    while True:
        work = [next(given, None)]
        if is_split:
            torch.distributed.broadcast_object_list(work)
        if not work[0]:
            return
        rates = time_steps(work[0], step)
        if leads:
            answer(*rates)


def run_llama(file, threads):
    import llama_cpp as llama
    import numpy

    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(os.fsencode(file), llama.llama_model_default_params())
    options = llama.llama_context_default_params()
    options.n_threads = options.n_threads_batch = int(threads)
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    batch, contexts = llama.llama_batch_init(options.n_batch, 0, 1), {}

    def step(context, rows):
        """Each row is a request, a position and a token. Returns each request's likeliest next."""
        lasts = {request: index for index, (request, _, _) in enumerate(rows)}
        batch.n_tokens = len(rows)
        for index, (request, position, token) in enumerate(rows):
            batch.token[index], batch.pos[index], batch.n_seq_id[index] = token, position, 1
            batch.seq_id[index][0], batch.logits[index] = request, lasts[request] == index
        if llama.llama_decode(context, batch) != 0:
            sys.exit("llama_decode failed")
        logits = (llama.llama_get_logits_ith(context, index) for index in lasts.values())
        return [int(numpy.ctypeslib.as_array(row, (vocabulary,)).argmax()) for row in logits]

    def run(prompt, generate, count):
        options.n_ctx, options.n_seq_max = count * (prompt // 256 + 2) * 256, count
        if (key := (options.n_ctx, count)) not in contexts:
            contexts[key] = llama.llama_init_from_model(model, options)
        context, tokens = contexts[key], []
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        start = time.perf_counter()
        for request in range(count):
            rows = [(request, *one) for one in enumerate(prompt_of(prompt, request))]
            for first in range(0, prompt, options.n_batch):
                token = step(context, rows[first : first + options.n_batch])
            tokens += token
        middle = time.perf_counter()
        for position in range(prompt, prompt + generate):
            tokens = step(context, [(request, position, t) for request, t in enumerate(tokens)])
        return count * prompt / (middle - start), count * generate / (time.perf_counter() - middle)

    features = llama.llama_print_system_info().decode()
    for work in workloads(f"llama-cpp-python {llama.__version__}, {features}"):
        answer(*run(*work))


if __name__ == "__main__":
    engines = {"kerf": run_kerf, "transformers": run_transformers, "llama": run_llama}
    engines[sys.argv[1]](*sys.argv[2:])
