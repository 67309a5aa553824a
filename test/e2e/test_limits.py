"""Inputs that are deep or large work, or are refused at once. The sizes are such that work which
grew faster than its input would outlast any timeout."""

import json
import subprocess

import pytest
from cases import MODELS
from conftest import call, plan_of, refusal

ROWS, SQUARE = "tensor<?x8xf32>", "tensor<8x8xf32>"
SMALL_MEMORY = ["prlimit", f"--as={3 << 30}", "--core=0"]


def doubling(name, lines):
    pairs = (f"#{name}{n + 1} = [#{name}{n}, #{name}{n}]" for n in range(lines))
    return "\n".join([f"#{name}0 = 1", *pairs])


DEEP = {
    "arrays": "module attributes {a.b = " + "[" * 10**5,
    "regions": "module {" * 10**5,
    "types": "func.func private @f(" + "tuple<" * 10**5,
    "locations": "module {} loc(" + "callsite(" * 10**5,
    "signs": "#m = affine_map<(d0) -> (" + "- " * 10**6 + "d0)>",
    "spaced signs": "#m = affine_map // >\n <(d0) -> // >\n (" + "- " * 10**6 + "d0)>",
    "old line ends": "// a comment\rmodule attributes {a.b = " + "[" * 10**5,
    "sums": "#m = affine_set<(d0) : (d0 >= 0, " + "d0 floordiv 2 + " * 10**5 + "d0 >= 0)>",
    "aliases": "#a0 = 1\n" + "".join(f"#a{n + 1} = [#a{n}]\n" for n in range(10**5)),
    "doubling": doubling("a", 60),
}


@pytest.mark.parametrize("tool", ["kerf-compile", "kerf-opt"])
@pytest.mark.parametrize("name", DEEP)
def test_deep_ir_is_refused(name, tool, tmp_path):
    (tmp_path / "deep.mlir").write_text(DEEP[name])
    message = refusal(tool, tmp_path / "deep.mlir", launcher=SMALL_MEMORY)
    assert "deep.mlir:" in message and "which is the limit" in message


@pytest.mark.parametrize(
    "text",
    ["module {" * 3000 + "}" * 3000,
     "module attributes {a.b = " + "[" * 3000 + "]" * 3000 + "} {}",
     "module attributes {a.b = " + "tuple<" * 3000 + ">" * 3000 + "} {}"],
    ids=["regions", "arrays", "types"],
)  # fmt: skip
def test_deep_bytecode_is_refused(text, tmp_path):
    command = ["prlimit", "--stack=unlimited", "mlir-opt-22", "--mlir-disable-threading"]
    command += ["--emit-bytecode", "-o", tmp_path / "deep.mlirbc"]
    subprocess.run(command, input=text, text=True, check=True)
    for tool in ("kerf-compile", "kerf-opt"):
        message = refusal(tool, tmp_path / "deep.mlirbc", launcher=SMALL_MEMORY)
        assert "deep.mlirbc: the IR is nested more than 1000 levels" in message


def test_ir_just_within_the_limit(tmp_path):
    strings = f'a.s = "{"[" * 2000}\\"{"(" * 2000}" // {"{" * 2000}\n'
    inner = f"module attributes {{{strings}}} {{}}"
    nested = "module {" * 998 + inner + "}" * 998
    function = f"func.func @main(%x: {ROWS}) -> {ROWS} {{ return %x : {ROWS} }}"
    (tmp_path / "deep.mlir").write_text(f"{doubling('a', 10)}\n{nested}\n{function}")
    assert call("kerf-opt", tmp_path / "deep.mlir").stdout.count("module") == 1000
    assert "verified" in call("kerf-compile", tmp_path / "deep.mlir", "--mesh", "tp=2").stdout


def test_a_huge_config_is_refused(tmp_path):
    (tmp_path / "huge.json").write_text('{"a": [' + "{}," * 10**7 + "0]}")
    message = refusal("kerf-compile", tmp_path / "huge.json", launcher=SMALL_MEMORY)
    assert "huge.json has more than 1048576 values" in message


@pytest.mark.parametrize(
    "operands",
    [lambda n: (n, n), lambda n: (n, max(n - 1, 0)), lambda n: (n, 0), lambda n: (0, n)],
    ids=["doubling", "fibonacci", "right", "left"],
)
@pytest.mark.parametrize("start", ["columns", "rows"])
def test_long_sums_are_verified(start, operands, tmp_path):
    def linear(result, x, weight):
        return f"%{result} = kerf.linear %{x}, %{weight} : ({ROWS}, {SQUARE}) -> {ROWS}"

    count, weights = 5000, ", ".join(f"%{name}: {SQUARE}" for name in "abc")
    lines = [f"func.func @main(%x: {ROWS}, {weights}) -> {ROWS} {{", linear("h", "x", "c")]
    lines += [linear("v0", "h" if start == "rows" else "x", "a")]
    lines += [
        "%v{} = kerf.add %v{}, %v{} : {}".format(n + 1, *operands(n), ROWS) for n in range(count)
    ]
    lines += [linear("y", f"v{count}", "b"), f"return %y : {ROWS}", "}"]
    (tmp_path / "sums.mlir").write_text("\n".join(lines))
    done = call("kerf-compile", tmp_path / "sums.mlir", "--mesh", "tp=2", launcher=SMALL_MEMORY)
    assert "\nverified" in done.stdout


def test_a_tp_plan_with_keys_for_each_layer(tmp_path):
    layers, styles = 2048, {"mlp.up_proj": "colwise_rep", "self_attn.o_proj": "rowwise"}
    config = MODELS["mistral"] | {"num_hidden_layers": layers}
    (tmp_path / "config.json").write_text(json.dumps(config))
    plans = []
    for names in (["*"], range(layers)):
        keys = {f"layers.{n}.{key}": style for n in names for key, style in styles.items()}
        (tmp_path / "keys.json").write_text(json.dumps(keys))
        flags = ["--mesh", "tp=2", "--tp-plan", tmp_path / "keys.json"]
        plans.append(plan_of(tmp_path, tmp_path, *flags)["blocks"])
    assert plans[0] == plans[1] and plans[0][2]["strategy"] == "simple"


@pytest.mark.parametrize(
    ("given", "usual"),
    [("--mesh TP=2,Pp=2", "--mesh tp=2,pp=2"), ("--hardware 2XH100", "--hardware 2xh100"),
     ("--dtype BFloat16", "--dtype bf16"), ("--dtype fp16", "--dtype f16"),
     ("--target CUDA", "--target cuda"),
     ("--hardware l4 --objective Throughput", "--hardware l4 --objective throughput")],
)  # fmt: skip
def test_usual_spellings(given, usual, checkpoint):
    got, want = (call("kerf-compile", checkpoint("gpt2"), *s.split()) for s in (given, usual))
    assert got.stdout == want.stdout
