"""Transformers as people write them in PyTorch, with names that say nothing."""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F  # noqa: N812
import transformers
from torch import nn
from torch.export import Dim

WIDTH, HEADS, KV_HEADS, SIZE, LAYERS = 36, 6, 2, 8, 2


class RootMeanSquare(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return (x.float() / (x.float().square().mean(-1, keepdim=True) + 1e-5).sqrt()).type_as(
            x
        ) * self.gain


def rotate(x):
    with torch.no_grad():
        angles = torch.outer(
            torch.arange(x.shape[-2]).float(), 30.0 ** -(torch.arange(0, SIZE, 2) / SIZE)
        )
        angles = angles.repeat(1, 2)
    a, b = x.chunk(2, -1)
    return (x * angles.cos() + torch.cat([-b, a], -1) * angles.sin()).type_as(x)


class Apple(nn.Module):
    """Stacked q, k and v, repeat_interleave, attention as matmul and softmax, and a fused gate."""

    def __init__(self):
        super().__init__()
        self.a, self.b = RootMeanSquare(WIDTH), RootMeanSquare(WIDTH)
        self.c, self.d = (
            nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * SIZE),
            nn.Linear(HEADS * SIZE, WIDTH),
        )
        self.e, self.f = nn.Linear(WIDTH, 2 * 23, bias=False), nn.Linear(23, WIDTH)

    def forward(self, x):
        batch, length, _ = x.shape
        parts = self.c(self.a(x)).split([HEADS * SIZE, KV_HEADS * SIZE, KV_HEADS * SIZE], -1)
        q, k, v = (part.view(batch, length, -1, SIZE).transpose(1, 2) for part in parts)
        k, v = (y.repeat_interleave(HEADS // KV_HEADS, dim=1) for y in (rotate(k), v))
        scores = rotate(q) @ k.transpose(-1, -2) / math.sqrt(SIZE)
        scores = scores.masked_fill(torch.ones(length, length).tril() == 0, -math.inf)
        x = x + self.d((scores.softmax(-1) @ v).transpose(1, 2).reshape(batch, length, -1))
        gate, up = self.e(self.b(x)).chunk(2, -1)
        return x + self.f(F.silu(gate) * up)


class Pear(nn.Module):
    """addmm on flat tokens, q, k and v unbound, a bias for each head, and an activation by hand."""

    def __init__(self):
        super().__init__()
        shapes = [(WIDTH, 3 * HEADS * SIZE), (HEADS * SIZE, WIDTH), (WIDTH, 50), (50, WIDTH)]
        self.w = nn.ParameterList(torch.empty(shape) for shape in shapes)
        self.z = nn.ParameterList(torch.empty(shape[1]) for shape in shapes)
        self.slopes = nn.Parameter(torch.empty(HEADS))

    def project(self, x, index):
        return torch.addmm(self.z[index], x.flatten(0, 1), self.w[index]).view(*x.shape[:2], -1)

    def forward(self, x):
        q, k, v = self.project(x, 0).unflatten(-1, (3, HEADS, SIZE)).permute(2, 0, 3, 1, 4).unbind()
        places = torch.arange(x.shape[1])
        bias = -(places[:, None] - places).abs() * self.slopes[:, None, None]
        y = F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)
        x = F.layer_norm(x + self.project(y, 1), [WIDTH])
        h = self.project(x, 2)
        h = 0.5 * h * (1 + torch.tanh(0.7978845608 * (h + 0.044715 * h**3)))
        return F.layer_norm(x + self.project(h, 3), [WIDTH])


class Plum(nn.Module):
    """Slices, einsum and a soft cap, which no pattern raises; and changes in place."""

    def __init__(self):
        super().__init__()
        self.p, self.q = nn.Linear(WIDTH, 3 * HEADS * SIZE), nn.Linear(HEADS * SIZE, WIDTH)
        self.r = nn.Sequential(
            nn.Linear(WIDTH, 17), nn.LeakyReLU(0.1, inplace=True), nn.Linear(17, WIDTH)
        )

    def forward(self, x):
        y, n = self.p(x), HEADS * SIZE
        q, k, v = (y[..., i * n : (i + 1) * n].unflatten(-1, (HEADS, SIZE)) for i in range(3))
        weights = (3 * torch.tanh(torch.einsum("bihd,bjhd->bhij", q, k) / 3)).softmax(-1)
        x = x + self.q(torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2))
        x += self.r(x)
        return x


class Quince(nn.Module):
    """torch.nn's attention with its weights asked for, which takes bmm on batch * heads."""

    def __init__(self):
        super().__init__()
        self.m = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.n = nn.Sequential(nn.Linear(WIDTH, 20), nn.Mish(), nn.Linear(20, WIDTH))

    def forward(self, x):
        skipped = torch.arange(x.shape[1]).expand(x.shape[:2]) % 3 == 1
        x = x + self.m(x, x, x, key_padding_mask=skipped)[0]
        return x + self.n(x)


@dataclass
class Example:
    build: object
    # From the batch size and the length to the keyword arguments.
    inputs: object
    # The dimensions of each that are the batch and the length, or another length.
    dims: dict
    all_reduces: int = 2 * LAYERS
    all_gathers: int = 0
    raised: tuple = field(default=())

    def module(self):
        torch.manual_seed(0)
        module = self.build().eval()
        with torch.no_grad():
            for name, tensor in module.named_parameters():
                scale = tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.3
                is_gain = tensor.ndim == 1 and name.endswith(("weight", "gain"))
                tensor.copy_(torch.randn_like(tensor) * scale + is_gain)
        return module

    def dynamic_shapes(self):
        sizes = {"b": Dim("batch"), "l": Dim("length", max=40), "m": Dim("other")}
        return {
            name: {i: sizes[c] for i, c in enumerate(letters)}
            for name, letters in self.dims.items()
        }


def stack(layer, **options):
    return Example(
        lambda: nn.Sequential(*(layer() for _ in range(LAYERS))),
        lambda b, n: {"input": torch.randn(b, n, WIDTH)}, {"input": "bl"}, **options,
    )  # fmt: skip


def padding(batch, length):
    """True for the tokens that count."""
    skipped = torch.arange(batch) * (length - 1) // max(batch - 1, 1)
    return torch.arange(length) < length - skipped[:, None]


def tokens(batch, length):
    return {
        "input_ids": torch.randint(53, (batch, length)),
        "attention_mask": padding(batch, length).long(),
    }


SIZES = dict(
    hidden_size=WIDTH, intermediate_size=41, num_hidden_layers=LAYERS, num_attention_heads=HEADS
)


def llama(attention):
    config = transformers.LlamaConfig(
        **SIZES, vocab_size=53, num_key_value_heads=KV_HEADS, head_dim=SIZE, use_cache=False,
        tie_word_embeddings=True, attn_implementation=attention,
    )  # fmt: skip
    return Example(
        lambda: transformers.LlamaForCausalLM(config),
        tokens,
        {"input_ids": "bl", "attention_mask": "bl"},
        2 * LAYERS + 1,
        1,
        ("rms_norm", "rotate", "sdpa"),
    )


EXAMPLES = {
    "apple": stack(Apple, raised=("rms_norm", "rotate", "sdpa")),
    "pear": stack(Pear, raised=("linear",)),
    "plum": stack(Plum, raised=("split",)),
    "quince": stack(Quince, raised=("sdpa",)),
    "encoder": Example(
        lambda: nn.TransformerEncoder(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 41, batch_first=True),
            LAYERS,
            enable_nested_tensor=False,
        ),
        lambda b, n: {"src": torch.randn(b, n, WIDTH), "src_key_padding_mask": ~padding(b, n)},
        {"src": "bl", "src_key_padding_mask": "bl"},
    ),
    # Length first. The mask is not causal, and the memory has a length of its own.
    "decoder": Example(
        lambda: nn.TransformerDecoderLayer(WIDTH, HEADS, 41, activation="gelu", norm_first=True),
        lambda b, n: {
            "tgt": torch.randn(n, b, WIDTH),
            "memory": torch.randn(n + 4, b, WIDTH),
            "tgt_mask": torch.randn(n, n),
        },
        {"tgt": "lb", "memory": "mb", "tgt_mask": "ll"},
        all_reduces=3,
    ),
    "llama": llama("sdpa"),
    "llama-eager": llama("eager"),
    # The lookups of words and of token types share an all-reduce; that of positions has its own.
    "bert": Example(
        lambda: transformers.BertModel(transformers.BertConfig(**SIZES, vocab_size=53)),
        tokens,
        {"input_ids": "bl", "attention_mask": "bl"},
        2 * LAYERS + 2,
        1,
    ),
    "vit": Example(
        lambda: transformers.ViTForImageClassification(
            transformers.ViTConfig(**SIZES, image_size=12, patch_size=4)
        ),
        lambda b, _: {"pixel_values": torch.randn(b, 3, 12, 12)},
        {"pixel_values": "b"},
        all_gathers=1,  # The classifier is tiny, and stays whole.
    ),
}
