"""Tiny models with awkward shapes, and the ways in which each is run.

Plain data, so that `make gpu-kit` can compile the bundles without PyTorch.
"""

from dataclasses import dataclass

# The keys are those of config.json. Small rotary bases make every frequency matter.
MODELS = {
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


@dataclass(frozen=True)
class Case:
    tp: int
    dtype: str = "f32"
    compile_flags: tuple = ()
    run_flags: tuple = ()
    mpi: bool = False
    longest_prompt: int = 41

    def name(self):
        words = [f"tp{self.tp}", self.dtype, *self.compile_flags, *self.run_flags]
        words += ["mpi"] * self.mpi + ["long"] * (self.longest_prompt > 41)
        return "-".join(word.lstrip("-") for word in words)

    def compile_arguments(self, target):
        return ["--mesh", f"tp={self.tp}", "--dtype", self.dtype, "--target", target,
                *self.compile_flags]  # fmt: skip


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
