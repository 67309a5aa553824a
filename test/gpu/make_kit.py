"""Gathers what test/gpu/run needs on a machine with no network and no LLVM.

usage: make_kit.py BUILD
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TEST = Path(__file__).resolve().parents[1]
sys.path += [str(TEST / "e2e"), str(TEST / "bench")]

import torch  # noqa: E402
import training  # noqa: E402
from cases import EXPORTED, MODELS, cases_on_gpu, reproducible_on_gpu  # noqa: E402
from modules import EXAMPLES  # noqa: E402
from safetensors.torch import save_file  # noqa: E402
from test_pytorch_ops import GROUPS, Applying  # noqa: E402
from workloads import LLAMA_8B  # noqa: E402

import kerf  # noqa: E402
from kerf import cli  # noqa: E402

LIMIT = 60_000_000
# What any Linux has, and what comes with CUDA.
ALREADY_THERE = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|cu\w+|nccl|kerf_\w+)\.so")
# Open MPI's modules for fabrics and for MPI-IO pull in large libraries, and one host needs none.
UNNEEDED_MODULES = re.compile(r"ucx|ofi|psm|openib|usnic|uct|_(io|fs|fbtl|fcoll|sharedfp|osc|op)_")


def copy_with_libraries(file, folder, libraries):
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["strip", "--strip-unneeded", "-o", folder / file.name, file], check=True)
    listing = subprocess.run(["ldd", file], check=True, capture_output=True, text=True).stdout
    for name, path in re.findall(r"(\S+) => (/\S+)", listing):
        if not ALREADY_THERE.match(name) and not (libraries / name).exists():
            shutil.copy(path, libraries / name)


def copy_mpi(kit):
    """Debian's Open MPI, with the modules that it and PMIx load at run time."""
    system = next(Path("/usr/lib").glob("*/openmpi")).parent
    copy_with_libraries(Path("/usr/bin/orterun"), kit / "mpi/bin", kit / "lib")
    for name, folder in {"openmpi": "openmpi/lib/openmpi3", "pmix": "pmix2/lib/pmix"}.items():
        for module in (system / folder).glob("*.so"):
            if not UNNEEDED_MODULES.search(module.name):
                copy_with_libraries(module, kit / "mpi" / name, kit / "lib")


def compile_bundle(build, config, arguments, bundle):
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(config, file)
        file.flush()
        command = [file.name, *arguments, "-o", str(bundle)]
        if config in EXPORTED.values():
            assert cli.main(["compile", *command]) == 0
        else:
            subprocess.run([build / "bin/kerf-compile", *command], check=True, capture_output=True)
    (bundle / "plan.json").unlink()  # kerf-run does not read it.


def save_graph(build, module, inputs, folder):
    """A bundle for three ranks, with its weights, its inputs and what PyTorch makes of them."""
    with kerf.shard(module, (), inputs, target="cpu") as sharded, torch.no_grad():
        sharded.save(folder)
        outputs = torch.utils._pytree.tree_leaves(module(**inputs))
    save_file(inputs, folder / "inputs")
    save_file(
        {f"output.{i}": y.contiguous().clone() for i, y in enumerate(outputs)}, folder / "expected"
    )
    flags = ["--mesh", "tp=3", "--target", "cuda", "-o", folder / "bundle"]
    subprocess.run(
        [build / "bin/kerf-compile", folder / "model.mlir", *flags], check=True, capture_output=True
    )


def save_graphs(build, folder):
    for name, example in EXAMPLES.items():
        save_graph(build, example.module(), example.inputs(2, 37), folder / name)
    llama = EXAMPLES["llama"]
    save_graph(build, llama.module().bfloat16(), llama.inputs(2, 37), folder / "llama-bf16")
    for name, function in GROUPS.items():
        save_graph(build, Applying(function), {"x": torch.randn(3, 7, 12)}, folder / name)


def main(build):
    os.environ["KERF_BIN"] = str(build.resolve() / "bin")
    if not (build / "lib/libkerf_cuda.so").exists():
        sys.exit("The CUDA back end was not built: it needs nvcc and NCCL.")
    kit = build / "gpu-kit"
    shutil.rmtree(kit, ignore_errors=True)
    for name in ("runtime", "cuda", "mpi"):
        copy_with_libraries(build / f"lib/libkerf_{name}.so", kit / "lib", kit / "lib")
    for name in ("run", "bench", "diff", "conformance"):
        copy_with_libraries(build / f"bin/kerf-{name}", kit / "bin", kit / "lib")
    copy_mpi(kit)
    for model, config in (MODELS | EXPORTED).items():
        for case in cases_on_gpu(model) + reproducible_on_gpu(model):
            bundle = kit / "bundles" / model / case.name()
            compile_bundle(build, config, case.compile_arguments("cuda"), bundle)
        compile_bundle(build, config, ["--dtype", "f32"], kit / "bundles" / model / "cpu")
    compile_bundle(build, LLAMA_8B, ["--target", "cuda"], kit / "bundles/llama-8b")
    awq = LLAMA_8B | {"quantization_config": {"quant_method": "awq"}}
    compile_bundle(build, awq, ["--target=cuda", "--dtype=f16"], kit / "bundles/llama-8b-awq")
    for ranks in range(2, 9):
        compile_bundle(
            build,
            LLAMA_8B,
            ["--target=cuda", f"--mesh=tp={ranks}"],
            kit / f"bundles/llama-8b-tp{ranks}",
        )
    compile_bundle(
        build, LLAMA_8B, ["--target=cuda", "--reproducible"], kit / "bundles/llama-8b-reproducible"
    )
    # They are much alike, and so shrink to little.
    shutil.make_archive(kit / "bundles", "xztar", kit / "bundles")
    shutil.rmtree(kit / "bundles")
    save_graphs(build, kit / "graphs")
    training.save_programs(kit / "training", training.CASES)
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(kerf.__file__).parent, kit / "python/kerf", ignore=ignored)
    size = sum(file.stat().st_size for file in kit.rglob("*") if file.is_file())
    print(f"{kit}: {size / 1e6:.1f} MB. Copy it and test/ to the GPU machine; run test/gpu/run.")
    if size > LIMIT:
        sys.exit(f"That is over the limit of {LIMIT / 1e6:.0f} MB.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
