"""Random quantised matrices, stored as a `quantization_config` says, with the values they mean."""

import torch

FP4 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
E4M3 = torch.float8_e4m3fn


def pack(entries, bits, dim, dtype=torch.int32, order=None):
    """Neighbours along `dim` go into one element, the first lowest."""
    each = 8 * dtype.itemsize // bits
    entries = entries.movedim(dim, -1)
    entries = torch.nn.functional.pad(entries, (0, -entries.shape[-1] % each))
    slots = entries.unflatten(-1, (-1, each))[..., order or list(range(each))]
    return sum(slots[..., at] << bits * at for at in range(each)).to(dtype).movedim(-1, dim)


class Draw:
    """Scales and zero points for the blocks of a matrix. A side of None is the whole."""

    def __init__(self, shape, block, deviation, dtype, is_reordered=False):
        *stack, rows, columns = self.shape = shape
        height, width = (side or size for side, size in zip(block, (rows, columns), strict=True))
        self.rows, self.groups = torch.arange(rows) // height, torch.arange(columns) // width
        self.grid = (*stack, int(self.rows[-1]) + 1, int(self.groups[-1]) + 1)
        if is_reordered:
            self.groups = self.groups[torch.randperm(columns)]
        self.scales = ((1 + 2 * torch.rand(self.grid)) / 2 * deviation).to(dtype)

    def spread(self, blocks):
        return blocks.float()[..., self.rows, :][..., self.groups]

    def integers(self, bits, is_symmetric):
        """Codes, zero points and values."""
        codes = torch.randint(2**bits, self.shape)
        zeros = 2 ** (bits - 1) + torch.randint(-3, 4, self.grid) * (not is_symmetric)
        if not is_symmetric:
            zeros[..., :2, 0] = torch.tensor([0, 2**bits - 1])[: zeros.shape[-2]]
        return codes, zeros, (codes - self.spread(zeros)) * self.spread(self.scales)


def by_inputs(settings, shape, deviation):
    bits, is_awq = settings["bits"], settings["quant_method"] == "awq"
    block = 1, max(settings["group_size"], 0)
    draw = Draw(shape, block, deviation * 3.5 / 2**bits, torch.float16, settings.get("desc_act"))
    codes, zeros, values = draw.integers(bits, is_symmetric=False)
    order = [0, 2, 4, 6, 1, 3, 5, 7] if is_awq else None
    words = pack(zeros, bits, 0, order=order)
    if not is_awq and settings.get("checkpoint_format") != "gptq_v2":
        words -= 0x11111111 if bits == 4 else 0x01010101  # As in GPTQModel, a 0 borrows.
    stored = {"qweight": pack(codes, bits, 0 if is_awq else 1, order=order).T,
              "qzeros": words.T, "scales": draw.scales.T}  # fmt: skip
    return stored | ({} if is_awq else {"g_idx": draw.groups.int()}), values


def floats(shape, block, deviation, scale_type):
    draw = Draw(shape, block, deviation / 100, scale_type)
    codes = (100 * torch.randn(shape)).clamp(-448, 448).to(E4M3)
    codes.view(torch.uint8)[..., 0, :3] = torch.tensor(
        [1, 0x87, 0], dtype=torch.uint8
    )  # Subnormal.
    return codes, draw.scales, codes.float() * draw.spread(draw.scales)


def fp4(shape, group, deviation, scale_type):
    draw, codes = Draw(shape, (1, group), deviation, scale_type), torch.randint(16, shape)
    return pack(codes, 4, -1, torch.uint8), draw.scales, FP4[codes] * draw.spread(draw.scales)


def compressed(settings, shape, deviation):
    weights, form = settings["config_groups"]["all"]["weights"], settings["format"]
    bits, strategy = weights["num_bits"], weights["strategy"]
    block = (None if strategy == "tensor" else 1), weights.get("group_size")
    if form == "nvfp4-pack-quantized":
        codes, scales, values = fp4(shape, 16, 90, E4M3)
        divisor = (250 + 50 * torch.rand(1)) / deviation
        stored = {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": divisor}
        return stored, values / divisor
    if weights["type"] == "float":
        codes, scales, values = floats(shape, block, deviation, torch.bfloat16)
        return {
            "weight": codes,
            "weight_scale": scales[0] if strategy == "tensor" else scales,
        }, values
    draw = Draw(shape, block, deviation * 3.5 / 2**bits, torch.bfloat16, weights.get("actorder"))
    codes, zeros, values = draw.integers(bits, weights["symmetric"])
    stored = {"weight": (codes - 128).char(), "weight_zero_point": (zeros - 128).char()}
    if form == "pack-quantized":
        stored = {"weight_packed": pack(codes, bits, 1), "weight_zero_point": pack(zeros, bits, 0),
                  "weight_shape": torch.tensor(shape)}  # fmt: skip
    if weights["symmetric"]:
        del stored["weight_zero_point"]
    if weights.get("actorder"):
        stored["weight_g_idx"] = draw.groups.int()
    return stored | {"weight_scale": draw.scales}, values


def rounded_to_fp8(name, values, block):
    """The one layout that keeps a model's own weights, as near as FP8 has them."""
    draw = Draw(tuple(values.shape), block, 1, torch.float32)
    scales = (3 * draw.scales - 0.5) / 448
    codes = (values / draw.spread(scales)).clamp(-448, 448).to(E4M3)
    return {name: codes, f"{name}_scale_inv": scales}, codes.float() * draw.spread(scales)


def write(settings, name, shape, deviation):
    """The tensors that stand for the weight `name`, and its values. None if it stays as it is."""
    method, module = settings["quant_method"], name.removesuffix("weight")
    if method == "mxfp4" and len(shape) == 3:
        codes, scales, values = fp4(
            (shape[0], shape[2], shape[1]), 32, deviation / 3, torch.float8_e8m0fnu
        )
        stored = {"_blocks": codes.unflatten(-1, (-1, 16)), "_scales": scales.view(torch.uint8)}
        return {name + suffix: part for suffix, part in stored.items()}, values.mT
    if method == "mxfp4":
        return None
    if method == "fp8":
        scale_type = torch.float8_e8m0fnu if settings.get("scale_fmt") else torch.float32
        codes, scales, values = floats(shape, settings["weight_block_size"], deviation, scale_type)
        return {name: codes, f"{name}_scale_inv": scales}, values
    if method == "compressed-tensors":
        stored, values = compressed(settings, shape, deviation)
    elif method != "modelopt":
        stored, values = by_inputs(settings, shape, deviation)
    elif settings["quant_algo"] == "FP8":
        codes, scale, values = floats(shape, (None, None), deviation, torch.float32)
        stored = {"weight": codes, "weight_scale": scale.squeeze(), "input_scale": torch.rand(())}
    else:
        codes, scales, values = fp4(shape, 16, 90, E4M3)
        factor = deviation / (250 + 50 * torch.rand(()))
        stored, values = (
            {"weight": codes, "weight_scale": scales, "weight_scale_2": factor},
            values * factor,
        )
    return {module + suffix: part for suffix, part in stored.items()}, values
