"""Modules to train, each with its batches."""

import random

import reference
import torch
import torch.nn.functional as F  # noqa: N812
import transformers
from modules import WIDTH, Apple
from torch import nn
from training_checks import tokens, without_dropout

ENCODER = dict(hidden_size=30, num_attention_heads=5, num_hidden_layers=2, intermediate_size=41)


def stirred(module):
    """Fresh weights have no biases and attend evenly, which hides faults."""
    with torch.no_grad():
        for x in module.parameters():
            x.add_(torch.randn_like(x) * (x.shape[-1] ** -0.5 if x.ndim > 1 else 0.2))
    return without_dropout(module)


def language_model(folder):
    """The second batch is longer than a chunk, and has fewer rows than a mesh has replicas."""
    return without_dropout(reference.load(folder).float()), [tokens(5, 13), tokens(1, 70, 1)]


def padded(batch, left=0):
    rows, length = batch["input_ids"].shape
    mask = torch.arange(length) < length - torch.arange(rows)[:, None]
    mask = mask.flip(1) if left else mask
    labels = batch["input_ids"].masked_fill(~(mask & mask.roll(1, 1)), -100)
    return batch | {"attention_mask": mask.long(), "labels": labels}


def bert():
    config = transformers.BertConfig(vocab_size=53, **ENCODER)
    batches = [padded(tokens(5, 9)), padded(tokens(3, 14, 1)), padded(tokens(1, 6, 2))]
    return stirred(transformers.BertForMaskedLM(config)), batches


def classifier():
    config = transformers.LlamaConfig(vocab_size=53, pad_token_id=4, num_labels=3, **ENCODER)
    batches = [padded(tokens(rows, 9)) | {"labels": torch.randint(3, (rows,))} for rows in (4, 5)]
    return stirred(transformers.LlamaForSequenceClassification(config)), batches


def images(*counts, size=12):
    return [
        {"pixel_values": torch.randn(n, 3, size, size), "labels": torch.randint(7, (n,))}
        for n in counts
    ]


def vit():
    config = transformers.ViTConfig(image_size=12, patch_size=4, num_labels=7, **ENCODER)
    return stirred(transformers.ViTForImageClassification(config)), images(4, 7)


def resnet():
    """Its batch norms need the whole batch, and change their buffers."""
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[8, 12], depths=[1, 1], num_labels=7, hidden_act="silu"
    )
    return stirred(transformers.ResNetForImageClassification(config)), images(4, 5, size=24)


def t5():
    config = transformers.T5Config(
        vocab_size=53,
        d_model=24,
        d_kv=6,
        d_ff=31,
        num_layers=1,
        num_heads=3,
        decoder_start_token_id=0,
    )
    # The first batch's two lengths are equal only by chance.
    batches = [padded(tokens(4, 7)), padded(tokens(3, 9)) | {"labels": tokens(3, 5)["labels"]}]
    return stirred(transformers.T5ForConditionalGeneration(config)), batches


def balanced_experts():
    """The loss has a term for the router."""
    config = transformers.MixtralConfig(
        vocab_size=53, num_key_value_heads=1, num_local_experts=3, output_router_logits=True,
        router_aux_loss_coef=0.5, experts_implementation="eager", **ENCODER,
    )  # fmt: skip
    return stirred(transformers.MixtralForCausalLM(config)), [tokens(4, 7), tokens(3, 9, 1)]


class Clipping(torch.autograd.Function):
    @staticmethod
    def forward(_, x, bound):
        return x * 1

    @staticmethod
    def backward(_, gradient):
        return -gradient.clamp(-0.002, 0.002), None


class Odd(nn.Module):
    """Everything whose gradient, or whose result on a replica's rows, is easy to get wrong."""

    def __init__(self):
        super().__init__()
        self.table, self.unused = nn.Embedding(11, WIDTH, padding_idx=3), nn.Linear(2, 2)
        self.block, self.late = Apple(), nn.Linear(WIDTH, WIDTH)
        self.memory = nn.GRU(WIDTH, 6, batch_first=True)
        self.places, self.heat = (
            nn.Parameter(torch.zeros(40, WIDTH)),
            nn.Parameter(torch.tensor(1.0)),
        )

    def forward(self, ids, wanted, power):
        x = self.block(self.table(ids) + self.places[2:20][: ids.shape[1]])
        with torch.no_grad():
            fixed = self.late(x)
        x = Clipping.apply(self.late(x), 1) + F.softplus(60 * x) / 60 + x.detach() * fixed + x.data
        x = (
            x.transpose(0, 1)
            .reshape(-1, WIDTH)
            .relu()
            .clamp(min=0)
            .view(-1, len(ids), WIDTH)
            .transpose(0, 1)
        )
        last = self.memory(x / 9)[0][torch.arange(len(ids)), ids[:, 0] % 3]
        units = F.normalize(last * (ids[:, :1] > 1), dim=-1)
        contrast = F.cross_entropy(
            units @ last.T * self.heat, torch.arange(len(ids)), label_smoothing=0.1
        )
        chosen = last[wanted > 0].abs().pow(power).sum() / len(ids)
        return (
            contrast
            + chosen
            + F.mse_loss(last.softmax(0)[:, 0], wanted)
            + (last - last.mean(0)).max(1)[0].mean()
        )


def odd():
    shapes = (5, 8), (7, 4), (2, 6)
    batches = [
        {"ids": torch.randint(11, shape), "wanted": torch.randn(shape[0]), "power": 2}
        for shape in shapes
    ]
    return stirred(Odd()), batches


class Capped(nn.Module):
    """Attention by hand with a soft cap, and a bias, a mask that blinds a query, or both."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, 36), nn.Linear(12, WIDTH)
        self.bias = nn.Parameter(torch.zeros(3, 6, 6))

    def forward(self, x):
        q, k, v = self.first(x).unflatten(-1, (3, 3, 4)).permute(2, 0, 3, 1, 4)
        for is_biased, is_masked in (True, False), (False, True), (True, True):
            scores = 2 * (q @ k.mT / 3).tanh()
            scores = scores + self.bias if is_biased else scores
            scores = scores.masked_fill(torch.ones(6, 6).triu() > 0, -1e30) if is_masked else scores
            q = q + scores.softmax(-1) @ v
        return self.last(q.transpose(1, 2).flatten(2)).square().mean()


def capped():
    return stirred(Capped()), [{"x": torch.randn(rows, 6, WIDTH)} for rows in (4, 3)]


class Sinking(nn.Module):
    """Grouped heads with a sink each, which no fused attention takes."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, 40), nn.Linear(24, WIDTH)
        self.sinks = nn.Parameter(torch.zeros(6, 1, 1))

    def forward(self, x):
        parts = self.first(x).split([24, 8, 8], -1)
        q, k, v = (own.unflatten(-1, (-1, 4)).transpose(1, 2) for own in parts)
        k, v = (own.repeat_interleave(3, 1) for own in (k, v))
        scores = q @ k.mT
        weights = torch.cat([scores, self.sinks.expand(*scores.shape[:-1], 1)], -1).softmax(-1)
        return self.last((weights[..., :-1] @ v).transpose(1, 2).flatten(2)).square().mean()


def sinking():
    return stirred(Sinking()), [{"x": torch.randn(rows, 6, WIDTH)} for rows in (4, 3)]


class Decoder(nn.Module):
    """A language model as people write one, with names of its own."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Embedding(50, WIDTH), nn.Embedding(16, WIDTH)
        self.c, self.d = nn.ModuleList([Apple(), Apple()]), nn.Linear(WIDTH, 50)

    def forward(self, text, wanted):
        x = self.a(text) + self.b(torch.arange(text.shape[1]))
        for layer in self.c:
            x = layer(x)
        return F.cross_entropy(
            self.d(x)[:, :-1].transpose(1, 2), wanted[:, 1:], label_smoothing=0.1
        )


def decoder():
    batches = (tokens(4, 16), tokens(3, 5, 1))
    return stirred(Decoder()), [
        {"text": own["input_ids"], "wanted": own["labels"]} for own in batches
    ]


class RandomBlock(nn.Module):
    def __init__(self, dice, width):
        super().__init__()
        self.kind, self.size = (
            dice.choice(["attention", "attention", "mlp", "gated", "mixing"]),
            dice.choice([2, 4]),
        )
        self.kv_heads = dice.randint(1, 3)
        self.heads = self.kv_heads * dice.randint(1, 4)
        inner = self.heads * self.size

        def linear(inputs, outputs):
            return nn.Linear(inputs, outputs, bias=dice.random() < 0.5)

        self.norm = dice.choice([nn.LayerNorm, nn.RMSNorm])(width, eps=1e-4)
        self.first, self.last = linear(width, inner), linear(inner, width)
        self.second = linear(
            width, 2 * self.kv_heads * self.size if self.kind == "attention" else inner
        )
        self.inner_norm = dice.choice(
            [nn.Identity(), nn.RMSNorm(inner, eps=1e-2), nn.LayerNorm(inner, eps=1e-2)]
        )
        self.function = dice.choice(
            [nn.GELU(), nn.SiLU(), nn.Tanh(), nn.Softplus(), nn.Mish(), nn.Softsign()]
        )
        self.mixing, self.is_parallel = (
            dice.choice(["cumsum", "softmax", "mean"]),
            dice.random() < 0.3,
        )
        self.dim = dice.randint(0, 2)

    def forward(self, x, beside):
        y = self.norm(beside if self.is_parallel else x)
        inner = self.inner_norm(self.first(y))
        if self.kind == "attention":
            q, k, v = (
                own.unflatten(-1, (-1, self.size)).transpose(1, 2)
                for own in (inner, *self.second(y).chunk(2, -1))
            )
            inner = (
                F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
                .transpose(1, 2)
                .flatten(2)
            )
        elif self.kind == "mixing":
            inner = (
                inner
                + getattr(inner, self.mixing)(
                    self.dim, **{"keepdim": True} if self.mixing == "mean" else {}
                )
                / 3
            )
        else:
            inner = self.function(inner) * (self.second(y) if self.kind == "gated" else 1)
        return x + self.last(inner)


class RandomGraph(nn.Module):
    def __init__(self, dice, is_causal):
        super().__init__()
        width, classes = dice.choice([6, 9, 12]), dice.choice([50, 61])
        self.table, self.head = (
            nn.Embedding(classes, width, dice.choice([None, 7])),
            nn.Linear(width, classes),
        )
        blocks = (RandomBlock(dice, width) for _ in range(dice.randint(2, 4)))
        self.blocks = nn.ModuleList(
            own for own in blocks if not is_causal or own.kind != "mixing" or own.dim == 2
        )
        self.order = [*range(len(self.blocks)), *[0] * (dice.random() < 0.3)][
            : 2 * len(self.blocks)
        ]
        self.cap, self.is_causal = dice.choice([None, 3.0]), is_causal
        if dice.random() < 0.5:
            self.head.weight = self.table.weight
        for x in [*self.parameters()][: dice.choice([0, 0, 1, 7])]:
            x.requires_grad = x is self.head.bias

    def forward(self, input_ids, labels):
        x = before = self.table(input_ids)
        for number in self.order:
            x, before = self.blocks[number](x, before), x
        logits = self.head(x)
        logits = logits if self.cap is None else (logits / self.cap).tanh() * self.cap
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return loss if self.is_causal else loss + x.square().mean()


def random_options(seed):
    dice = random.Random(seed)
    while True:
        mesh = {
            axis: dice.choice([1, 2, 3])
            for axis in (("tp", "cp", "pp", "dp") if seed % 2 else ("tp", "dp"))
        }
        if 1 < torch.tensor([*mesh.values()]).prod() <= 6:
            break
    options = {
        "mesh": mesh,
        "zero": dice.randint(0, 3),
        "activation_checkpointing": dice.random() < 0.4,
    }
    return options | (
        {"microbatches": dice.randint(1, 4), "sequence_parallel": dice.random() < 0.5}
        if seed % 2
        else {}
    )


def random_graph(seed):
    """Odd seeds give causal language models."""
    dice = random.Random(-seed)
    batches = [tokens(dice.randint(2, 7), dice.randint(2, 11), number) for number in range(2)]
    return stirred(RandomGraph(dice, is_causal=seed % 2 == 1)), batches
