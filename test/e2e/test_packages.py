"""What `cmake --install` and pip give, used from outside the checkout."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import reference
from conftest import BIN, call, mpirun
from tokenizers import Tokenizer, models, pre_tokenizers

ROOT = Path(__file__).parents[2]
CACHE = dict(re.findall(r"^(\w+):\w+=(.*)$", (BIN.parent / "CMakeCache.txt").read_text(), re.M))
# As in the build under test, so that ccache has every object already.
NAMES = ("C_COMPILER", "CXX_COMPILER", "COMPILE_WARNING_AS_ERROR", "CUDA_ARCHITECTURES")
SETTINGS = {f"CMAKE_{name}": CACHE[f"CMAKE_{name}"] for name in NAMES if f"CMAKE_{name}" in CACHE}
SETTINGS["KERF_ASSERTIONS"] = CACHE["KERF_ASSERTIONS"]


@pytest.fixture(autouse=True)
def outside(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("KERF_BIN", "KERF_CUDA_BACKEND", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)


def run(*command, status=0):
    done = subprocess.run(
        [*map(str, command)], text=True, capture_output=True, stdin=subprocess.DEVNULL
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


@pytest.fixture(scope="module")
def build_host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", BIN.parent, "--prefix", folder / "first")
    prefix = (folder / "first").rename(folder / "moved")

    def build(name):
        source = ROOT / "docs/examples" / name
        run("cmake", "-S", source, "-B", name, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
        run("cmake", "--build", name)
        return Path(name).resolve()

    return build


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """From a git URL, which pip clones and then builds as it would a folder."""
    folder = tmp_path_factory.mktemp("wheel")
    git = ["git", f"--git-dir={folder}/kerf.git", f"--work-tree={ROOT}"]
    run("git", "init", "--bare", folder / "kerf.git")
    run(*git, "add", "--all", ROOT)
    run(*git, "-c", "user.name=test", "-c", "user.email=", "commit", "--message=Test")
    run(sys.executable, "-m", "venv", folder / "env")
    flags = [f"--config-settings=cmake.define.{name}={value}" for name, value in SETTINGS.items()]
    run(folder / "env/bin/pip", "wheel", "--no-deps", "-w", folder, *flags,
        f"git+file://{folder}/kerf.git")  # fmt: skip
    run(folder / "env/bin/pip", "install", *folder.glob("*.whl"))
    return folder / "env"


def test_a_c_project_links_the_runtime(build_host, checkpoint, bundle):
    compiled, built = bundle(checkpoint("llama-tied"), "--mesh", "tp=2"), build_host("runtime")
    want = call("kerf-run", compiled, "--tokens", "1,2,3").stdout.strip().split(",")
    assert run(built / "generate", compiled).split() == want
    assert run(*mpirun(2), built / "generate", compiled).split() == want
    assert "LLVM" not in run("ldd", built / "generate")


def test_a_cpp_project_links_the_compiler(build_host, checkpoint):
    output = run(build_host("compiler") / "shard", checkpoint("llama-tied"), "out.bundle")
    assert "15 heads of 8 on 3 kv" in output and "func.func @main_rank2" in output
    assert call("kerf-run", "out.bundle", "--tokens", 1).stdout
    Path("own.mlir").write_text("""
      !x = tensor<5x4xf32>
      !y = tensor<5x6xf32>
      func.func @f(%x: !x, %up: tensor<6x4xf32>, %down: tensor<4x6xf32>) -> !x {
        %0 = kerf.linear %x, %up : (!x, tensor<6x4xf32>) -> !y
        %1 = tosa.reverse %0 {axis = 0 : i32} : (!y) -> !y
        %2 = kerf.linear %1, %down : (!y, tensor<4x6xf32>) -> !x
        return %2 : !x
      }""")
    output = run(build_host("compiler") / "own_op", "own.mlir")
    assert output.count("(tensor<5x2xf32>) -> tensor<5x2xf32>") == output.count("all_reduce") == 3


def test_the_wheel_generates(wheel, checkpoint):
    folder = shutil.copytree(checkpoint("llama-tied"), Path("model"))
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(179)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("model/tokenizer.json")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    run(wheel / "bin/kerf-compile", folder, "--mesh", "tp=3", "--pack", "-o", "packed")
    output = run(wheel / "bin/kerf-run", "packed", "--tokens", "4,5", "--generate", 3)
    words = [f"w{token}" for token in reference.parse_lines(output)[0]]
    for model in (folder, "packed"):
        text = run(wheel / "bin/kerf", "generate", model, "w4 w5", "--max-new-tokens", 3)
        assert text.split() == words


def test_the_wheel_has_each_command_and_needs_only_the_system(wheel):
    [package] = wheel.glob("lib/*/site-packages/kerf")
    assert (package / "py.typed").exists()
    commands = list((package / "_native/bin").iterdir())
    assert len(commands) == 7
    for command in commands:
        assert run(wheel / "bin" / command.name, "--version").startswith(command.name)
        outer = [line for line in run("ldd", command).splitlines() if str(package) not in line]
        needed = set(re.findall(r"(\S+)\.so\S* =>", "\n".join(outer)))
        assert needed <= {"libc", "libgcc_s", "libm", "libstdc++"}


def test_a_source_build_without_llvm_says_what_to_install():
    message = run("cmake", "-S", ROOT, "-B", "b", "-DCMAKE_DISABLE_FIND_PACKAGE_MLIR=ON", status=1)
    assert "libmlir-22-dev" in message
