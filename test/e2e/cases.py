"""Tiny models with awkward shapes, and the ways in which each is run.

They are plain data, which the tests, `make gpu-kit` and `test/gpu/run` share.
"""

import math
from dataclasses import dataclass, replace

# The keys are those of config.json. Small rotary bases make every frequency matter.
PLAIN = {
    # Three groups on two ranks: one group is shared. The vocabulary is prime.
    "llama-tied": dict(
        model_type="llama", vocab_size=179, hidden_size=120, intermediate_size=217,
        num_hidden_layers=2, num_attention_heads=15, num_key_value_heads=3,
        tie_word_embeddings=True, rope_theta=70.0,
        rope_scaling={"type": "linear", "factor": 2.5},
    ),
    # Biases everywhere, and a head size that is not hidden / heads.
    "llama-biased": dict(
        model_type="llama", vocab_size=96, hidden_size=72, intermediate_size=160,
        num_hidden_layers=2, num_attention_heads=6, num_key_value_heads=2, head_dim=32,
        attention_bias=True, mlp_bias=True, hidden_act="gelu",
        rope_parameters={
            "rope_type": "llama3", "rope_theta": 900.0, "factor": 6.0, "low_freq_factor": 1.5,
            "high_freq_factor": 5.0, "original_max_position_embeddings": 48,
        },
    ),
    # One key/value head, and rows that are not 16-byte aligned.
    "mistral": dict(
        model_type="mistral", vocab_size=61, hidden_size=30, intermediate_size=45,
        num_hidden_layers=2, num_attention_heads=3, num_key_value_heads=1, sliding_window=11,
        max_position_embeddings=1024, rope_theta=40.0,
    ),
    # Groups of seven, and a window in the second layer only.
    "qwen2": dict(
        model_type="qwen2", vocab_size=233, hidden_size=112, intermediate_size=131,
        num_hidden_layers=2, num_attention_heads=14, num_key_value_heads=2,
        use_sliding_window=True, sliding_window=6, max_window_layers=1,
        max_position_embeddings=1024, rope_theta=200.0,
    ),
    "gpt2": dict(
        model_type="gpt2", vocab_size=149, n_embd=56, n_head=7, n_layer=2, n_positions=400,
        scale_attn_by_inverse_layer_idx=True, bos_token_id=0, eos_token_id=1,
    ),
}  # fmt: skip

SMALL = dict(vocab_size=83, intermediate_size=52, num_hidden_layers=2, pad_token_id=None)
# Blocks that divide nothing, are wider than a head, and are fewer than the ranks.
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 24]}
GEMMA = dict(
    SMALL, hidden_size=40, num_attention_heads=4, num_key_value_heads=2, head_dim=16,
    sliding_window=5, query_pre_attn_scalar=11,
)  # fmt: skip

# Each has something that takes a rule or a kernel of its own.
INTRICATE = {
    "qwen3-yarn": dict(
        SMALL, model_type="qwen3", hidden_size=40, num_attention_heads=6, num_key_value_heads=2,
        head_dim=16, attention_bias=True, rope_theta=300.0, max_position_embeddings=512,
        rope_scaling={"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64},
    ),
    "qwen3-fp8": dict(
        SMALL, model_type="qwen3", hidden_size=56, num_attention_heads=6, num_key_value_heads=2,
        head_dim=16, rope_theta=90.0, quantization_config=FP8,
    ),
    # The prompts lie on both sides of the trained length.
    "phi3-longrope": dict(
        SMALL, model_type="phi3", hidden_size=96, num_attention_heads=6, num_key_value_heads=3,
        partial_rotary_factor=0.5, rope_theta=50.0, original_max_position_embeddings=20,
        max_position_embeddings=640, sliding_window=30,
        rope_scaling={"type": "longrope", "short_factor": [1.0, 1.1, 1.3, 1.6],
                      "long_factor": [1.2, 2.0, 4.5, 9.0]},
    ),
    "gemma2": dict(
        GEMMA, model_type="gemma2", attn_logit_softcapping=1.5, final_logit_softcapping=2.5,
    ),
    "gemma3-text": dict(
        GEMMA, model_type="gemma3_text", sliding_window_pattern=2, rope_theta=900.0,
        rope_local_base_freq=30.0, rope_scaling={"rope_type": "linear", "factor": 4.0},
    ),
    "gemma3": dict(
        model_type="gemma3", mm_tokens_per_image=4, image_token_index=1000,
        text_config=dict(GEMMA, num_key_value_heads=1, sliding_window_pattern=2),
        vision_config=dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1,
                           num_attention_heads=1, image_size=8, patch_size=2),
    ),
    "neox": dict(
        SMALL, model_type="gpt_neox", hidden_size=80, num_attention_heads=5, rotary_pct=0.5,
        rotary_emb_base=60,
    ),
    "falcon-one-kv": dict(
        model_type="falcon", vocab_size=83, num_hidden_layers=2, hidden_size=56,
        num_attention_heads=7, rope_theta=80.0,
    ),
    "falcon-grouped": dict(
        model_type="falcon", vocab_size=83, num_hidden_layers=2, hidden_size=64, bias=True,
        num_attention_heads=8, num_kv_heads=2, new_decoder_architecture=True, ffn_hidden_size=70,
    ),
    # On most meshes, ranks share a key/value head whose squares must be counted once.
    "olmo2": dict(
        SMALL, model_type="olmo2", hidden_size=48, num_attention_heads=6, num_key_value_heads=2,
        rope_theta=80.0, eos_token_id=1,
    ),
}  # fmt: skip

WITH_EXPERTS = {
    "mixtral": dict(
        SMALL, model_type="mixtral", hidden_size=32, num_attention_heads=4, num_key_value_heads=2,
        num_local_experts=5, num_experts_per_tok=2, rope_theta=80.0,
    ),
    "qwen3-moe-fp8": dict(
        SMALL, model_type="qwen3_moe", hidden_size=40, num_attention_heads=4, head_dim=8,
        num_key_value_heads=2, num_experts=7, num_experts_per_tok=3, moe_intermediate_size=37,
        num_hidden_layers=3, mlp_only_layers=[1], quantization_config=FP8,
    ),
}  # fmt: skip


def compressed(form, **weights):
    return {"quant_method": "compressed-tensors", "format": form, "ignore": ["lm_head"],
            "config_groups": {"all": {"targets": ["Linear"], "weights": weights}}}  # fmt: skip


INT4 = dict(type="int", num_bits=4, strategy="group", group_size=32)
LAYOUTS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32},
    "gptq-reordered": {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True},
    "gptq-8": {"quant_method": "gptq", "bits": 8, "group_size": 48},
    "gptq-v2-by-row": {"quant_method": "gptq", "bits": 4, "group_size": -1,
                       "checkpoint_format": "gptq_v2"},
    "packed-int4": compressed("pack-quantized", **INT4, symmetric=True),
    "packed-reordered": compressed("pack-quantized", **INT4, symmetric=False, actorder="group"),
    "packed-int8": compressed("pack-quantized", **INT4 | {"num_bits": 8}, symmetric=True),
    "int8": compressed("int-quantized", type="int", num_bits=8, strategy="channel",
                       symmetric=False),
    "fp8-by-row": compressed("float-quantized", type="float", num_bits=8, strategy="channel"),
    "fp8-by-tensor": compressed("float-quantized", type="float", num_bits=8, strategy="tensor"),
    "packed-nvfp4": compressed("nvfp4-pack-quantized", type="float", num_bits=4,
                               strategy="tensor_group", group_size=16),
    "fp8-e8m0": FP8 | {"scale_fmt": "ue8m0"},
    "modelopt-fp8": {"quant_method": "modelopt", "quant_algo": "FP8"},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "mxfp4": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
}  # fmt: skip
QUANTIZABLE = {
    "dense": dict(
        SMALL, model_type="qwen2", hidden_size=64, intermediate_size=176, num_attention_heads=4,
        num_key_value_heads=2, rope_theta=80.0,
    ),
    "experts": dict(
        SMALL, model_type="qwen3_moe", hidden_size=48, num_attention_heads=6, head_dim=8,
        num_key_value_heads=2, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=80,
    ),
}  # fmt: skip
FOUR_BITS = {
    "qwen2-awq": QUANTIZABLE["dense"] | {"quantization_config": LAYOUTS["awq"]},
    "qwen2-gptq": QUANTIZABLE["dense"] | {"quantization_config": LAYOUTS["gptq-reordered"]},
    "qwen2-nvfp4": QUANTIZABLE["dense"] | {"quantization_config": LAYOUTS["nvfp4"]},
}

MODELS = PLAIN | INTRICATE | WITH_EXPERTS | FOUR_BITS

GROUPED = dict(SMALL, hidden_size=48, num_attention_heads=6, num_key_value_heads=2, head_dim=16)
LATENT = dict(
    SMALL, hidden_size=48, num_attention_heads=5, num_key_value_heads=5, q_lora_rank=20,
    kv_lora_rank=24, qk_nope_head_dim=12, qk_rope_head_dim=8, v_head_dim=10, n_routed_experts=7,
    moe_intermediate_size=37, num_experts_per_tok=4, n_group=1, topk_group=1,
    first_k_dense_replace=1, max_position_embeddings=512,
)  # fmt: skip
# These have no importer.
EXPORTED = {
    # Sinks; experts that are transposed, interleaved and biased.
    "gpt-oss": dict(
        GROUPED, model_type="gpt_oss", num_local_experts=6, num_experts_per_tok=4, sliding_window=7,
        max_position_embeddings=512,
        rope_parameters={"rope_type": "yarn", "rope_theta": 300.0, "factor": 8.0,
                         "original_max_position_embeddings": 64},
    ),
    # ALiBi, in attention that is written by hand.
    "bloom": dict(model_type="bloom", vocab_size=83, hidden_size=48, n_head=6, n_layer=2),
    # Chunks, complex rotary pairs, a layer without positions, and experts with no hook.
    "llama4": dict(
        GROUPED, model_type="llama4_text", intermediate_size_mlp=70, num_local_experts=5,
        num_experts_per_tok=3, attention_chunk_size=12, no_rope_layers=[1, 0], floor_scale=8,
        max_position_embeddings=512,
    ),
    # A router with sigmoids, groups and a bias, and a shared expert.
    "glm4-moe": dict(
        GROUPED, model_type="glm4_moe", moe_intermediate_size=37, n_routed_experts=8, n_group=2,
        num_experts_per_tok=3, use_qk_norm=True, max_position_embeddings=512,
    ),
    # Latent attention, whose values have another size than its keys.
    "deepseek-v3": dict(LATENT, model_type="deepseek_v3"),
    # The matrices of all experts are the rows of one.
    "dbrx": dict(
        model_type="dbrx", vocab_size=83, d_model=48, n_heads=6, n_layers=2, max_seq_len=512,
        attn_config={"kv_n_heads": 2, "rope_theta": 900.0, "clip_qkv": 4.0},
        ffn_config={"ffn_hidden_size": 37, "moe_num_experts": 6, "moe_top_k": 5},
    ),
    # Experts make the queries too.
    "jetmoe": dict(
        SMALL, model_type="jetmoe", hidden_size=48, num_key_value_heads=3, kv_channels=8,
        num_local_experts=5, num_experts_per_tok=3, max_position_embeddings=512,
    ),
    # A norm on each expert's result.
    "ergo": dict(
        GROUPED, model_type="ergo", head_dim=8, moe_intermediate_size=37, num_experts=6,
        num_experts_per_tok=4, max_position_embeddings=512,
    ),
    # A latent of the real width, which takes a CUDA kernel of its own.
    "deepseek-wide": dict(
        LATENT, model_type="deepseek_v3", kv_lora_rank=512, qk_rope_head_dim=64,
        qk_nope_head_dim=64, v_head_dim=48, num_hidden_layers=1,
    ),
    "deepseek-v2-fp8": dict(
        LATENT, model_type="deepseek_v2", hidden_size=50, q_lora_rank=None, quantization_config=FP8,
    ),
}  # fmt: skip
EXPORTED["gpt-oss-mxfp4"] = EXPORTED["gpt-oss"] | dict(
    hidden_size=64, intermediate_size=96, quantization_config=LAYOUTS["mxfp4"]
)

# These have slots too, and so cannot be split along cp.
RECURRENT = {
    # The gated delta rule, with two value heads on each key head.
    "qwen3.5": dict(
        GROUPED, model_type="qwen3_5_text", layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=3, linear_num_value_heads=6, linear_key_head_dim=20,
        linear_value_head_dim=12, max_position_embeddings=512,
    ),
    # No attention at all. One group, whose norm needs an all-reduced statistic.
    "mamba2": dict(
        model_type="mamba2", vocab_size=83, hidden_size=40, num_hidden_layers=2, num_heads=5,
        head_dim=16, n_groups=1, state_size=9, chunk_size=16,
    ),
    # Two groups of three heads, which most meshes cut, beside attention.
    "nemotron-h": dict(
        GROUPED, model_type="nemotron_h", layers_block_type=["linear_attention", "full_attention"],
        mamba_num_heads=6, mamba_head_dim=8, n_groups=2, ssm_state_size=9, chunk_size=16,
        max_position_embeddings=512,
    ),
    # Short convolutions, a bias by distance, and sinks for each token.
    "inkling2": dict(
        GROUPED, model_type="inkling2_text", unpadded_vocab_size=83, swa_num_attention_heads=4,
        swa_num_key_value_heads=2, swa_head_dim=16, sliding_window_size=7, rel_extent=11,
        layer_types=["hybrid_sliding", "hybrid"], moe_intermediate_size=24, n_routed_experts=4,
        num_experts_per_tok=3, n_layers_per_attn_res_block=2, max_position_embeddings=512,
    ),
    # A state of one number for each channel, with gates from a matrix for each block of them.
    "recurrent-gemma": dict(
        GROUPED, model_type="recurrent_gemma", block_types=["recurrent", "attention"], lru_width=48,
        attention_window_size=11,
    ),
    # Convolutions within each head of the queries and keys.
    "zaya": dict(
        GROUPED, model_type="zaya", moe_intermediate_size=37, num_experts=4, router_hidden_size=16,
        attention_bias=True, cca_time1=3, max_position_embeddings=512,
    ),
    # Mamba 1, beside attention and experts.
    "jamba": dict(
        SMALL, model_type="jamba", hidden_size=36, num_attention_heads=4, num_key_value_heads=2,
        attn_layer_period=2, attn_layer_offset=1, num_experts=4, num_experts_per_tok=3,
        mamba_d_state=5, max_position_embeddings=512,
    ),
}  # fmt: skip

# An indexer picks their keys, so cp is refused too. With few heads, many scores would tie at 0.
SPARSE = {
    # The second layer reads the first one's selection.
    "glm-dsa": dict(
        LATENT, model_type="glm_moe_dsa", index_topk=9, index_head_dim=16, index_n_heads=24,
        num_hidden_layers=3, indexer_types=["full", "shared", "full"],
    ),
    # It picks groups of three tokens, by their mean.
    "qwen4": dict(
        GROUPED, model_type="qwen4_text", layer_types=["linear_attention", "indexed_attention"],
        linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=16,
        linear_value_head_dim=16, indexer_budget=12, indexer_compress_ratio=3, indexer_n_heads=24,
        indexer_head_dim=16, max_position_embeddings=512,
    ),
}  # fmt: skip
EXPORTED |= RECURRENT | SPARSE


@dataclass(frozen=True)
class Case:
    tp: int
    dtype: str = "f32"
    compile_flags: tuple = ()
    run_flags: tuple = ()
    mpi: bool = False
    longest_prompt: int = 41
    pp: int = 1
    dp: int = 1
    cp: int = 1

    def mesh(self):
        others = {"cp": self.cp, "pp": self.pp, "dp": self.dp}
        return {"tp": self.tp} | {axis: size for axis, size in others.items() if size > 1}

    def ranks(self):
        return math.prod(self.mesh().values())

    def name(self):
        words = [f"{axis}{size}" for axis, size in self.mesh().items()]
        words += [self.dtype, *self.compile_flags, *self.run_flags]
        words += ["mpi"] * self.mpi + ["long"] * (self.longest_prompt > 41)
        return "-".join(word.lstrip("-") for word in words)

    def compile_arguments(self, target):
        mesh = ",".join(f"{axis}={size}" for axis, size in self.mesh().items())
        return ["--mesh", mesh, "--dtype", self.dtype, "--target", target, *self.compile_flags]


CASES = [
    Case(1),
    Case(2, run_flags=("--step-tokens", "7")),
    Case(3, longest_prompt=300),
    Case(5, run_flags=("--max-batch", "2")),
    Case(16),
    Case(1, "bf16", longest_prompt=150),
    Case(2, "bf16"),
    Case(4, "f16"),
    Case(3, compile_flags=("--simple-shard",)),
    Case(4, compile_flags=("--min-local-size", "40")),
    Case(3, mpi=True),
    Case(2, "bf16", mpi=True),
]

FEW_CASES = [
    Case(1),
    Case(3, run_flags=("--step-tokens", "16")),
    Case(7),
    Case(2, "bf16"),
    Case(4, "f16"),
]

EXPERT_CASES = [
    Case(2, compile_flags=("--expert-parallel",), longest_prompt=250),
    Case(3, compile_flags=("--expert-parallel",), mpi=True),
    Case(8, compile_flags=("--expert-parallel",)),
    Case(3, "f16", compile_flags=("--expert-parallel",)),
    Case(3, compile_flags=("--simple-shard",)),
    Case(1, dp=3, compile_flags=("--shard-experts",), run_flags=("--step-tokens", "16")),
    Case(2, dp=2, compile_flags=("--shard-experts", "--sequence-parallel"), mpi=True),
    Case(1, "f16", dp=2, compile_flags=("--shard-experts",)),
    Case(2, pp=2, dp=2, compile_flags=("--shard-experts", "--expert-parallel", "--overlap")),
]

SEQUENCE, SHARD, OVERLAP = "--sequence-parallel", "--shard-weights", "--overlap"
SHORT_STEPS = ("--step-tokens", "16")

# For every model.
COMBINED_CASES = [
    Case(2, cp=2, pp=2, compile_flags=(SEQUENCE, OVERLAP), run_flags=SHORT_STEPS),
    Case(1, dp=2, compile_flags=(SHARD,)),
    Case(3, compile_flags=("--split", "2,5,1")),
]

MESH_MODELS = ("llama-biased", "gpt2", "gemma2", "qwen3-moe-fp8")
MESH_CASES = [
    Case(5, compile_flags=(SEQUENCE,)),
    Case(2, dp=4),
    Case(3, compile_flags=("--whole-groups",)),
    Case(2, pp=2, compile_flags=("--split", "1,3", SEQUENCE, "--expert-parallel"), mpi=True),
    Case(1, pp=4, longest_prompt=200),
    Case(1, "bf16", cp=3, longest_prompt=150),
    Case(3, "f16", compile_flags=(OVERLAP,), longest_prompt=150),
    Case(2, cp=2, pp=2, dp=2, compile_flags=(SEQUENCE, SHARD, OVERLAP)),
    Case(1, pp=2, dp=2, compile_flags=(SHARD,), mpi=True),
    Case(2, cp=2, compile_flags=(SEQUENCE, OVERLAP), run_flags=SHORT_STEPS, mpi=True),
]


SLOT_CASES = [
    Case(2, pp=2, compile_flags=(SEQUENCE, OVERLAP), run_flags=SHORT_STEPS),
    Case(2, dp=2, compile_flags=(SHARD,), mpi=True),
    Case(3, compile_flags=("--split", "2,5,1"), run_flags=("--max-batch", "1")),
]

# With --reproducible, each has the bits of one rank.
REPRODUCIBLE_CASES = [
    Case(2, compile_flags=("--split", "3,1", "--expert-parallel"), run_flags=("--threads", "5")),
    Case(3, run_flags=("--step-tokens", "7"), mpi=True),
    Case(7),
    Case(3, pp=2, compile_flags=(SEQUENCE, OVERLAP), run_flags=SHORT_STEPS),
    Case(2, dp=2, compile_flags=(SHARD, "--simple-shard")),
]


def cases_of(model):
    if model == "deepseek-wide":
        return FEW_CASES
    if model in SPARSE:
        # In 16 bits, rounding changes which keys are picked.
        return [case for case in FEW_CASES + SLOT_CASES if case.dtype == "f32"]
    if model in RECURRENT:
        return FEW_CASES + SLOT_CASES
    if model in EXPORTED:
        # An attention lies between JetMoE's dispatch and its combine, so its tokens cannot travel.
        return [
            case
            for case in FEW_CASES + EXPERT_CASES + COMBINED_CASES + MESH_CASES
            if model != "jetmoe" or "--shard-experts" not in case.compile_flags
        ]
    own = CASES if model in PLAIN else FEW_CASES + EXPERT_CASES * (model in WITH_EXPERTS)
    # In a request of four tokens, one expert that bf16 picks otherwise would spoil the median.
    meshes = [replace(case, dtype="f16") if case.dtype == "bf16" else case for case in MESH_CASES]
    meshes = meshes if model in WITH_EXPERTS else MESH_CASES
    return own + COMBINED_CASES + meshes * (model in MESH_MODELS)


def reproducible_on_gpu(model):
    """The first is what the others must equal."""
    wanted = ("qwen2", "qwen2-gptq", "olmo2", "qwen3-moe-fp8", "glm-dsa", "qwen3.5", "jamba")
    return [
        replace(case, dtype="bf16", compile_flags=(*case.compile_flags, "--reproducible"))
        for case in [Case(1), *REPRODUCIBLE_CASES] * (model in wanted)
    ]


def cases_on_gpu(model):
    is_cut_short = model in EXPORTED and model not in [*RECURRENT, *SPARSE, "deepseek-wide"]
    return FEW_CASES + COMBINED_CASES if is_cut_short else cases_of(model)
