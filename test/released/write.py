"""Writes a sample of each stored format with the Kerf in $KERF_BIN and on $PYTHONPATH.

Run it once for each release that changes a format, and never again for that folder: the point of
the samples is that they stay as that release wrote them. test/e2e/test_released.py opens them.

usage: write.py NEW_FOLDER
"""

import os
import re
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "e2e"))

import reference  # noqa: E402
import torch  # noqa: E402
from safetensors.torch import save_file  # noqa: E402

import kerf  # noqa: E402

DENSE = dict(
    model_type="llama", vocab_size=23, hidden_size=12, intermediate_size=10, num_hidden_layers=2,
    num_attention_heads=3, num_key_value_heads=1, attention_bias=True, rope_theta=40.0,
    tie_word_embeddings=True, max_position_embeddings=512,
)  # fmt: skip
EXPERTS = DENSE | dict(
    model_type="qwen3_moe", num_hidden_layers=1, head_dim=4, num_experts=3, num_experts_per_tok=2,
    moe_intermediate_size=6,
    quantization_config={"quant_method": "fp8", "weight_block_size": [4, 8]},
)  # fmt: skip
NODES = Path(__file__).resolve().parent / "0.1.0/nodes/model.mlir"
BUNDLES = {
    "tp": "dense --mesh tp=2",
    "cuda": "dense --mesh tp=2 --target cuda --sequence-parallel --overlap",
    "pp": "dense --mesh pp=2",
    "cp": "dense --mesh cp=2",
    "dp": "dense --mesh dp=2 --shard-weights",
    "experts": "experts --mesh tp=2 --expert-parallel",
}


def run(line: str) -> str:
    tool, *words = line.split()
    command = [Path(os.environ["KERF_BIN"], tool), *words]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def write_module() -> None:
    torch.manual_seed(0)
    layer, x = torch.nn.TransformerEncoderLayer(6, 3, 8).eval(), torch.randn(4, 2, 6)
    kerf.shard(layer, (x,), target="cpu").save("module")
    save_file({"src": x}, "module/inputs.safetensors")
    save_file({"output.0": layer(x).detach()}, "module/outputs.safetensors")
    run("kerf-compile module/model.mlir --mesh tp=2 -o graph.bundle")
    run("kerf-compile module/model.mlir --mesh tp=2 --weights module --pack -o packed-graph.bundle")


def write_nodes() -> None:
    """The outputs are those of the release itself."""
    Path("nodes").mkdir()
    Path("nodes/model.mlir").write_text(NODES.read_text())
    torch.manual_seed(0)
    found = re.findall(r'weight "(\w+)" : tensor<(.*)xf32>', Path("nodes/model.mlir").read_text())
    weights = {name: torch.randn(*map(int, shape.split("x"))) / 2 for name, shape in found}
    save_file(weights | {"order": torch.tensor([7, -1])}, "nodes/model.safetensors")
    save_file({"ids": torch.tensor([3, 22, 0, 11, 7])}, "nodes/inputs.safetensors")
    run("kerf-compile nodes/model.mlir --mesh tp=2 -o nodes/cpu.bundle")
    options = "--mesh tp=4 --expert-parallel --target cuda"
    run(f"kerf-compile nodes/model.mlir {options} -o nodes/cuda.bundle")
    files = "--inputs nodes/inputs.safetensors --outputs nodes/outputs.safetensors"
    run(f"kerf-run nodes/cpu.bundle --weights nodes {files}")


def main(folder: Path) -> None:
    folder.mkdir()
    os.chdir(folder)
    reference.save_checkpoint(DENSE, Path("dense"))
    reference.save_checkpoint(EXPERTS, Path("experts"))
    for name, line in BUNDLES.items():
        model, _, options = line.partition(" ")
        # From the config, since a bundle would hold a folder's absolute path.
        run(f"kerf-compile {model}/config.json {options} -o {name}.bundle")
    run("kerf-compile experts --mesh tp=2 --pack -o packed.bundle")
    run("kerf-translate --import-hf dense -o model.mlir")
    run("kerf-opt model.mlir --emit-bytecode -o model.mlirbc")
    run("kerf-opt model.mlir --kerf-auto-shard=tp=2 -o sharded.mlir")
    run("kerf-opt sharded.mlir --emit-bytecode -o sharded.mlirbc")
    run(
        "kerf-run tp.bundle --weights dense --tokens 3,4,5 --generate 2 --trace trace "
        "--trace-ops model.layers.1.mlp --trace-values"
    )
    run("kerf-bench --calibrate -o profile.json")
    run("kerf-compile dense --devices 2 --hardware profile.json --choice-json choice.json")
    Path("bench.json").write_text(
        run("kerf-bench tp.bundle --weights dense --prompt 4 --generate 2 --json")
    )
    write_module()
    write_nodes()
    run("kerf-opt nodes/model.mlir --emit-bytecode -o nodes/model.mlirbc")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
