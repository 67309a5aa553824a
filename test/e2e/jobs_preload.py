"""What every rank of jobs.py would otherwise import and set up for itself."""

import warnings

import peft  # noqa: F401
import torch
import training_checks  # noqa: F401

import kerf.training.causal
import kerf.training.module  # noqa: F401

torch.set_num_threads(1)
with warnings.catch_warnings(action="ignore"):
    sizes = [{0: torch.export.Dim.AUTO}]
    program = torch.export.export(torch.nn.Linear(2, 2), (torch.zeros(3, 2),), dynamic_shapes=sizes)
    program.run_decompositions({})
