"""Holds a parallel module's losses and gradients against one process in float64."""

import copy
import math

import reference
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

import kerf

BOUND = 2e-4


def tokens(rows, length, seed=0, classes=50):
    """The rows have fewer and fewer labels that count, and the last has none."""
    ids = torch.randint(3, classes, (rows, length), generator=torch.Generator().manual_seed(seed))
    ignored = torch.arange(length) < torch.linspace(0, length * (rows > 1), rows)[:, None]
    return {"input_ids": ids, "labels": ids.masked_fill(ignored, -100)}


def without_dropout(module):
    for part in module.modules():
        if isinstance(part, torch.nn.Dropout):
            part.p = 0.0
        for name, value in vars(part).items():
            if "dropout" in name and isinstance(value, float):
                setattr(part, name, 0.0)
        if hasattr(part, "config"):
            part.config.use_cache = False
    return module.train()


def whole_gradients(model):
    """On rank 0."""
    kept = [x.detach().clone() for x in model.parameters()]
    with torch.no_grad():
        for x in model.parameters():
            x.copy_(torch.zeros_like(x) if x.grad is None else x.grad)
        whole = model.full_state_dict()
        for x, values in zip(model.parameters(), kept, strict=True):
            x.copy_(values)
    return whole


def exact_loss(exact, batch):
    output = exact(
        **tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, batch)
    )
    return getattr(output, "loss", output)


def assert_step_agrees(model, exact, batch, own=None, bound=BOUND):
    """`own` is this replica's part of the batch."""
    loss, norm = model.forward_backward(**own or batch), model.clip_grad_norm_(math.inf)
    gradients = whole_gradients(model)
    want = exact_loss(exact, batch)
    want.backward()
    whole = torch.nn.utils.clip_grad_norm_(exact.parameters(), math.inf).item()
    assert math.isclose(loss, want.item(), rel_tol=bound / 4, abs_tol=1e-6), (loss, want)
    assert math.isclose(norm, whole, rel_tol=bound), (norm, whole)
    shares = dict(model.named_parameters())
    for name, x in exact.named_parameters():
        assert (shares[name].grad is None) == (x.grad is None or not shares[name].numel()), name
        if gradients and x.grad is not None:
            error = (gradients[name] - x.grad).norm() / (x.grad.norm() + whole / 100)
            assert error <= bound, f"the gradient of {name} is off by {error}"
    for name in exact.state_dict().keys() & dict(exact.named_buffers()).keys():
        x = exact.get_buffer(name)
        torch.testing.assert_close(
            model.get_buffer(name).to(x), x, rtol=bound, atol=bound, msg=name
        )


def check_training(module, batches, options, split=None):
    """A step of SGD after each batch shows whether all copies of a weight got its gradient.
    `split` takes a replica's rows. Returns the plan."""
    exact = copy.deepcopy(module).double()
    for name, x in exact.named_parameters():
        if any(
            part in name for part in getattr(module, "_keep_in_fp32_modules_strict", None) or ()
        ):
            x.data = x.data.float()
    own = [split(batch) if split else batch for batch in batches]
    model = kerf.parallelize(module, own[0], **options)
    optimizers = [torch.optim.SGD(one.parameters(), lr=0.1) for one in (model, exact)]
    for batch, part in zip(batches, own, strict=True):
        assert_step_agrees(model, exact, batch, part)
        norm = model.clip_grad_norm_(1.0)
        torch.nn.utils.clip_grads_with_norm_(exact.parameters(), 1.0, norm.double())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return model.plan


def check_built(build, arguments, options):
    """`build` gives a module and its batches."""
    torch.manual_seed(0)
    return check_training(*build(*arguments), options)


def ranks_of(options):
    return math.prod(options["mesh"].values())


def is_first():
    return dist.get_rank() == 0


def load(folder):
    return without_dropout(reference.load(folder).float())


def assert_same_weights(got, want, **bounds):
    torch.testing.assert_close(
        got, {name: x.to(got[name].dtype) for name, x in want.items()}, **bounds
    )
