"""kerf.shard where a module is no pure function of its inputs, and with weights from a folder."""

import copy
import itertools
import random
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import reference
import torch
import transformers
from cases import MODELS
from conftest import edit_weights
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

import kerf

CPU = {"mesh": {"tp": 2}, "target": "cpu"}


class Running(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.function = nn.Linear(6, 6), function
        self.kept, self.count, self.past = None, 0, []
        self.box, self.older, self.newer = SimpleNamespace(n=0), torch.zeros(6), torch.zeros(6)

    def forward(self, x):
        return self.function(self, self.first(x))


def assert_calls_agree(module):
    twin = copy.deepcopy(module)
    with kerf.shard(module, (torch.randn(4, 6),), **CPU) as sharded, torch.no_grad():
        for x in torch.randn(3, 4, 6):
            torch.testing.assert_close(sharded(x), twin(x))


ALIASES = {
    "dropout": lambda h: functional.dropout(h, 0.1, training=False),
    "no dropout": lambda h: functional.dropout(h, 0.0, training=True),
    "dropout in place": lambda h: functional.dropout(h, 0.1, training=False, inplace=True),
    "alpha dropout": lambda h: functional.alpha_dropout(h, 0.1),
    "channel dropout": lambda h: functional.dropout1d(h, 0.1, training=False),
    "a view of dropout": lambda h: functional.dropout(h, 0.1, training=False)[:, :2],
    "type_as": lambda h: h.type_as(h),
    "to": lambda h: h.to(torch.float32),
    "contiguous": lambda h: h.contiguous(),
    "flatten": lambda h: h.flatten(),
    "einsum": lambda h: torch.einsum("ab->ba", h),
    "atleast_2d": torch.atleast_2d,
    "a copy": lambda h: h.t().contiguous(),
}


@pytest.mark.parametrize("name", ALIASES)
def test_a_change_in_place_reaches_every_alias(name):
    def both_ways(_, h):
        other = ALIASES[name](h)
        other.relu_()
        seen = h * 2
        h.add_(1)
        return seen + other.sum()

    assert_calls_agree(Running(both_ways).eval())


def cache(self, h):
    self.kept = h if self.kept is None else torch.cat([self.kept, h])
    return self.kept.sum(0)


def first_input(self, h):
    self.kept = h if self.kept is None else self.kept
    return self.kept + h


def counter(self, h):
    self.count += 1
    return h * (self.count > 5)


def history(self, h):
    self.past.append(h)
    return sum(self.past)


def helper(self, h):
    self.box.n += 1
    return h * self.box.n


def delay(self, h):
    result, self.older, self.newer = h + self.older, self.newer, h[0]
    return result


def tensor_in_place(self, h):
    return h + self.older.add_(1)


def first_call(self, h):
    result, self.kept = h * (2 if self.kept else 3), True
    return result


@pytest.mark.parametrize(
    ("function", "words"),
    [(cache, "kept"), (first_input, "kept"), (counter, "count"), (history, "past"),
     (helper, "box.n"), (delay, "newer"), (first_call, "kept"), (tensor_in_place, "older")],
)  # fmt: skip
def test_state_is_refused_and_the_module_is_unharmed(function, words):
    module = Running(function).eval()
    with pytest.raises(kerf.KerfError, match=words):
        kerf.shard(module, (torch.randn(4, 6),), **CPU)
    assert (module.kept, module.count, module.past, module.box.n) == (None, 0, [], 0)
    assert not module.older.any() and not module._forward_hooks


@dataclass(slots=True)
class Slotted:
    n: int = 0


def in_slots(self, h):
    self.kept.n += 1
    return h * (self.kept.n > 5)


def in_the_class(self, h):
    type(self).calls = getattr(type(self), "calls", 0) + 1
    return h * type(self).calls


def in_a_function(self, h):
    result, self.kept = self.kept(h), torch.tanh
    return result


def in_a_dtype(self, h):
    result, self.kept = h * (1 + (self.kept == h.dtype)), h.dtype
    return result


def behind_data(self, h):
    result, self.first.bias.data = h + 1, h.detach()[0]
    return result


def in_a_closure(past):
    return lambda _, h: past.append(h) or sum(past)


@pytest.mark.parametrize(
    ("function", "kept"),
    [(in_slots, Slotted()), (in_the_class, None), (in_a_function, torch.relu),
     (in_a_dtype, torch.float16), (behind_data, None), (in_a_closure([]), None),
     (lambda self, h: h * next(self.kept), itertools.cycle([1, 2])),
     (lambda self, h: h * self.kept.random(), random.Random(0))],
)  # fmt: skip
def test_state_in_other_places_is_refused(function, kept):
    module = Running(function).eval()
    module.kept = kept
    with pytest.raises(kerf.KerfError, match=r"keeps state|\.data"):
        kerf.shard(module, (torch.randn(4, 6),), **CPU)


def last_result(self, h):
    self.kept = h.softmax(-1) * torch.tensor([2.0])
    return self.kept + h


def lazy_table(self, h):
    self.kept = torch.arange(6.0).cos() if self.kept is None else self.kept
    return h * self.kept


@pytest.mark.parametrize("function", [last_result, lazy_table])
def test_attributes_that_change_no_later_call_are_allowed(function):
    assert_calls_agree(Running(function).eval())


@pytest.mark.parametrize(
    "function", [lambda x: x.squeeze() * 2, lambda x: x + 1 if x.shape[0] == 1 else x * 2]
)
def test_a_size_of_one_that_the_export_missed_is_refused(function):
    module = type("Small", (nn.Module,), {"forward": lambda _, x: function(x)})()
    sizes = [{0: torch.export.Dim("rows")}]
    with kerf.shard(module, (torch.randn(4, 6),), dynamic_shapes=sizes, **CPU) as sharded:
        assert sharded(torch.ones(2, 6)).tolist() == [[2] * 6] * 2
        with pytest.raises(kerf.KerfError, match=r"traced for sizes with .*x.shape\[0\]"):
            sharded(torch.ones(1, 6))


def test_a_backward_pass_fails_and_inference_does_not():
    module, x = nn.Linear(6, 6), torch.ones(2, 6, requires_grad=True)
    with kerf.shard(module, (x,), **CPU) as sharded:
        with pytest.raises(kerf.KerfError, match="gives no gradients"):
            (sharded(x) + x).sum().backward()
        torch.testing.assert_close(sharded(x).detach().add_(1), module(x).detach() + 1)
        with pytest.raises(kerf.KerfError, match="gives no gradients"):
            nn.Linear(6, 2)(sharded(x.detach())).sum().backward()
        assert sharded(x.detach()).numpy().shape == (2, 6)
        module.requires_grad_(False)
        nn.Linear(6, 2)(sharded(x.detach())).sum().backward()
        with torch.inference_mode():
            assert not sharded(x).requires_grad


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("name", "kind"),
    [("llama-tied", "AutoModelForCausalLM"), ("llama-tied", "AutoModel"),
     ("neox", "AutoModelForCausalLM")],
)  # fmt: skip
def test_a_models_own_folder(name, kind, device, tmp_path):
    folder, ids = tmp_path / "model", torch.tensor([[5, 6, 7, 8]])
    reference.save_checkpoint(MODELS[name] | {"use_cache": False}, folder, max_shard_size="100KB")
    kind = getattr(transformers, kind)
    want = kind.from_pretrained(folder)(ids)[0].detach()
    with torch.device(device):  # Its own weights are others, or none.
        module = kind.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()
    with kerf.shard(module, (ids.to(device),), weights=folder, **CPU) as sharded:
        torch.testing.assert_close(sharded(ids)[0], want, rtol=1e-4, atol=1e-4)
        sharded.save(tmp_path / "saved")
    stored = {n: t for file in folder.glob("*.safetensors") for n, t in load_file(file).items()}
    saved = load_file(tmp_path / "saved/model.safetensors")
    assert all(torch.equal(saved[n], stored[n]) for n in saved if "inv_freq" not in n)


def test_what_a_folder_lacks_is_named(tmp_path):
    reference.save_checkpoint(MODELS["llama-tied"] | {"use_cache": False}, tmp_path)
    module, ids = reference.load(tmp_path).float(), torch.tensor([[5, 6]])
    table = "model.embed_tokens.weight"
    edit_weights(tmp_path, lambda tensors: tensors.update({"lm_head.weight": tensors[table] + 1}))
    with pytest.raises(kerf.KerfError, match="different values for"):
        kerf.shard(module, (ids,), weights=tmp_path, **CPU)
    edit_weights(tmp_path, lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(kerf.KerfError, match=f"{tmp_path} has no tensor model.norm.weight"):
        kerf.shard(module, (ids,), weights=tmp_path, **CPU)


@pytest.mark.parametrize(
    ("extra", "words"), [("weight_scale_inv", "scales"), ("base.lora_A.weight", "adapter")]
)
def test_a_stored_tensor_that_would_change_the_result_is_refused(extra, words, tmp_path):
    module = nn.Linear(6, 6)
    save_file(module.state_dict() | {extra: torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(kerf.KerfError, match=f"{extra} .*{words}"):
        kerf.shard(module, (torch.ones(2, 6),), weights=tmp_path, **CPU)


def test_a_stored_copy_of_an_unsaved_buffer_is_named_and_ignored(tmp_path):
    reference.save_checkpoint(MODELS["llama-tied"] | {"use_cache": False}, tmp_path)
    module, ids = reference.load(tmp_path).float(), torch.tensor([[5, 6, 7]])
    stale = {"model.rotary_emb.inv_freq": module.model.rotary_emb.inv_freq + 1}
    edit_weights(tmp_path, lambda tensors: tensors.update(stale))
    with pytest.warns(match="does not use model.rotary_emb.inv_freq"):
        sharded = kerf.shard(module, (ids,), weights=tmp_path, **CPU)
    with sharded:
        torch.testing.assert_close(sharded(ids)[0], module(ids)[0], rtol=1e-4, atol=1e-4)


def test_weights_that_changed_after_sharding_are_not_saved(tmp_path):
    module = nn.Linear(6, 6)
    with kerf.shard(module, (torch.ones(2, 6),), **CPU) as sharded:
        module.weight.data.add_(1)
        with pytest.raises(kerf.KerfError, match="have changed"):
            sharded.save(tmp_path)
    assert not list(tmp_path.iterdir())
