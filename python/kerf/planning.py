"""`make generate` writes this file from include/kerf/Transforms/Options.td."""

import os
from collections.abc import Sequence
from typing import TypedDict


class PlanningOptions(TypedDict, total=False):
    min_local_size: int | None
    simple_shard: bool
    expert_parallel: bool
    stages: Sequence[int] | None
    sequence_parallel: bool
    shard_weights: bool
    overlap: bool
    split: Sequence[int] | None
    whole_groups: bool
    tp_plan: str | os.PathLike[str] | None
    shard_experts: bool
    reproducible: bool
    devices: int | None
    nodes: int | None
    hardware: str | os.PathLike[str] | None
    memory: str | Sequence[str] | None
    prompt: int | None
    generate: int | None
    batch: int | None
    objective: str | None


# The flags of `kerf generate`, each with what stands for its value, if it has one.
FLAGS = {
    "min-local-size": "N",
    "simple-shard": "",
    "expert-parallel": "",
    "stages": "N,N,...",
    "sequence-parallel": "",
    "shard-weights": "",
    "overlap": "",
    "split": "N,N,...",
    "whole-groups": "",
    "tp-plan": "FILE",
    "shard-experts": "",
    "reproducible": "",
    "devices": "N",
    "nodes": "N",
    "hardware": "NAME|FILE",
    "memory": "SIZES",
}
