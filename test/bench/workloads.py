"""The models that the benchmarks run with random weights, and the work that they take."""

LLAMA_8B = dict(
    model_type="llama", vocab_size=128256, hidden_size=4096, intermediate_size=14336,
    num_hidden_layers=32, num_attention_heads=32, num_key_value_heads=8, rms_norm_eps=1e-5,
    max_position_embeddings=131072, dtype="bfloat16",
    rope_parameters={
        "rope_type": "llama3", "rope_theta": 500000.0, "factor": 8.0, "low_freq_factor": 1.0,
        "high_freq_factor": 4.0, "original_max_position_embeddings": 8192,
    },
)  # fmt: skip
LLAMA_70B = LLAMA_8B | dict(
    hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64
)
LLAMA_405B = LLAMA_8B | dict(
    hidden_size=16384, intermediate_size=53248, num_hidden_layers=126, num_attention_heads=128
)
TINYLLAMA = dict(
    model_type="llama", vocab_size=32000, hidden_size=2048, intermediate_size=5632,
    num_hidden_layers=22, num_attention_heads=32, num_key_value_heads=4, rms_norm_eps=1e-5,
    max_position_embeddings=2048, dtype="bfloat16",
)  # fmt: skip
SMOLLM2 = TINYLLAMA | dict(
    vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30,
    num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True,
    max_position_embeddings=8192,
)  # fmt: skip
# The sizes of OLMoE 1B-7B, in the architecture of Mixtral.
EXPERTS = TINYLLAMA | dict(
    model_type="mixtral", intermediate_size=1024, num_hidden_layers=4, num_attention_heads=16,
    num_key_value_heads=16, num_local_experts=64, num_experts_per_tok=8,
)  # fmt: skip


def layer_weights(config):
    """The elements of one layer's matrices that a token meets: (q, k and v; the others)."""
    hidden = config["hidden_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    wide = config["intermediate_size"] * config.get("num_experts_per_tok", 1)
    return hidden * (hidden + 2 * kv), hidden * (
        hidden + 3 * wide + config.get("num_local_experts", 0)
    )


def decode_bytes(config):
    """What one decode step must read: each 16-bit matrix once. The cache is not counted."""
    head = config["vocab_size"] * config["hidden_size"]
    return 2 * (config["num_hidden_layers"] * sum(layer_weights(config)) + head)


def cache_bytes(config):
    """Of one token."""
    head_size = config["hidden_size"] // config["num_attention_heads"]
    return 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_size


def prefill_flops(config):
    """For each token, the products that Kerf really computes. Attention is not counted, nor what
    follows the last layer's attention, which only the last token needs."""
    qkv, rest = layer_weights(config)
    return 2 * (config["num_hidden_layers"] * (qkv + rest) - rest)
