"""From a module and a batch to this rank's verified program."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from kerf.errors import KerfError
from kerf.tools import run_tool
from kerf.training.general import General
from kerf.training.ranks import AXES
from kerf.training.token_batches import could_be_tokens
from kerf.training.tracing import Batch
from kerf.training.translated import Job, Translated


@dataclass
class Compiled:
    """`exported` is what `kerf-translate --export-training` writes."""

    translated: Translated
    exported: dict[str, Any]


def _as_language_model(
    job: Job, batch: Batch, rows: int, options: Mapping[str, bool]
) -> Translated | None:
    needs = [f"{axis}={size}" for axis in ("cp", "pp") if (size := job.ranks.sizes[axis]) > 1]
    needs += [name for name in ("sequence_parallel", "expert_parallel") if options[name]]
    needs += [f"microbatches={job.microbatches}"] * (job.microbatches > 1)
    try:
        if not could_be_tokens(batch):
            raise KerfError(
                "its batch is not token ids and labels of one shape, with at most attention_mask "
                f"and position_ids, but {', '.join(batch.names)}"
            )
        from kerf.training import causal  # It imports transformers, which takes seconds.

        return causal.translate(job, batch, rows)
    except KerfError as error:
        if needs:
            raise KerfError(
                f"{needs[0]} needs a causal language model, and this module is none; tp and dp "
                f"work for any. The reason: {error}"
            ) from error
    return None


def export_rank(text: str, sizes: Mapping[str, int], options: Mapping[str, bool], rank: int) -> Any:
    """`rank` counts within a replica."""
    flags = [f"{axis}={sizes[axis]}" for axis in AXES[:-1]]
    flags += [name.replace("_", "-") for name, is_set in options.items() if is_set]
    passes = [
        "--kerf-raise", f"--kerf-auto-shard={' '.join(flags)}", "--kerf-sink-gathers",
        f"--kerf-derive-gradients=replicas={sizes['dp']}", "--mlir-print-debuginfo",
    ]  # fmt: skip
    sharded = run_tool("kerf-opt", passes, text, remarks=False)
    return json.loads(run_tool("kerf-translate", [f"--export-training={rank}"], sharded))


def compile_for(job: Job, batch: Batch, rows: int, options: Mapping[str, bool]) -> Compiled:
    """`rows` are those of all replicas. `options` are switches of --kerf-auto-shard."""
    ranks = job.ranks

    def finish(translated: Translated) -> Compiled:
        rank = ranks.rank % ranks.stride("dp")
        return Compiled(translated, export_rank(translated.text, ranks.sizes, options, rank))

    if language_model := _as_language_model(job, batch, rows, options):
        return finish(language_model)
    # The IR cannot say every function of a size. Each size of a batch then gets its own trace.
    with suppress(KerfError):
        return finish(General(job, batch, rows, has_fixed_sizes=False))
    return finish(General(job, batch, rows, has_fixed_sizes=True))
