"""A Llama or Mixtral with random bf16 weights, in the forms that the contestants read."""

import json

import torch
from safetensors.torch import load_file, save_file


def write_checkpoint(config, folder):
    hidden, wide = config["hidden_size"], config["intermediate_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm": [hidden], "post_attention_layernorm": [hidden],
        "self_attn.q_proj": [hidden, hidden], "self_attn.o_proj": [hidden, hidden],
        "self_attn.k_proj": [kv, hidden], "self_attn.v_proj": [kv, hidden],
    }  # fmt: skip
    mlp = [[wide, hidden], [hidden, wide], [wide, hidden]]
    if experts := config.get("num_local_experts"):
        layer["block_sparse_moe.gate"] = [experts, hidden]
        for index in range(experts):
            layer |= {f"block_sparse_moe.experts.{index}.w{n + 1}": mlp[n] for n in range(3)}
    else:
        layer |= {f"mlp.{name}_proj": mlp[n] for n, name in enumerate(["gate", "down", "up"])}
    shapes = {"model.embed_tokens": [config["vocab_size"], hidden], "model.norm": [hidden]}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head"] = shapes["model.embed_tokens"]
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    torch.manual_seed(0)
    tensors = {
        f"{name}.weight": (0.07 * torch.rand(shape) - 0.035 + (len(shape) == 1)).bfloat16()
        for name, shape in shapes.items()
    }
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def add_tokenizer(writer, folder):
    """That of SmolLM2."""
    import gguf

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids, special = tokenizer["model"]["vocab"], {one["id"] for one in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    kinds = (gguf.TokenType.NORMAL, gguf.TokenType.CONTROL)
    writer.add_token_types([kinds[id in special] for id in range(len(ids))])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def write_gguf(folder, dtype, file):
    import gguf

    config = json.loads((folder / "config.json").read_text())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(file, "llama")
    if (folder / "tokenizer.json").exists():
        add_tokenizer(writer, folder)
    else:
        writer.add_tokenizer_model("none")
    writer.add_rope_freq_base(config.get("rope_theta", 10000))
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors = load_file(folder / "model.safetensors")
    if experts := config.get("num_local_experts"):
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config["num_experts_per_tok"])
        for first in [name for name in tensors if ".experts.0." in name]:
            stack = [
                tensors.pop(first.replace("experts.0", f"experts.{n}")) for n in range(experts)
            ]
            tensors[
                first.replace("block_sparse_moe.experts.0", "feed_forward.experts").removeprefix(
                    "model."
                )
            ] = torch.stack(stack)
    for name, tensor in tensors.items():
        own = names.get_name(name, try_suffixes=[".weight"])
        if (
            "q_proj" in name or "k_proj" in name
        ):  # There, the features that turn together are adjacent.
            tensor = tensor.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        is_matrix = tensor.ndim > 1 and "gate_inp" not in own
        if is_matrix and dtype == "bf16":
            kind = gguf.GGMLQuantizationType.BF16
            writer.add_tensor(own, tensor.view(torch.uint8).numpy(), raw_dtype=kind)
        else:
            writer.add_tensor(own, (tensor.half() if is_matrix else tensor.float()).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
