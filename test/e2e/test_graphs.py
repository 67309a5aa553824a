"""kerf-run --inputs on IR written by hand. Here "cuda" is the host emulation."""

import pytest
import torch
from conftest import call, refusal
from safetensors.torch import load_file, save_file

# Two parallel branches and a residual, with all weights as arguments.
MODEL = """
!x = tensor<?x6xf32>
!h = tensor<?x7xf32>
func.func @main(%x: !x, %residual: !x, %up: tensor<7x6xf32>, %down: tensor<7x6xf32>,
                %bias: tensor<6xf32>) -> (!x {kerf.name = "y"}) {
  %0 = kerf.linear %x, %up : (!x, tensor<7x6xf32>) -> !h
  %1 = kerf.activation relu %0 : !h
  %2 = kerf.linear %1, %down, %bias transposed : (!h, tensor<7x6xf32>, tensor<6xf32>) -> !x
  %3 = kerf.linear %x, %down : (!x, tensor<7x6xf32>) -> !h
  %4 = kerf.linear %3, %up transposed : (!h, tensor<7x6xf32>) -> !x
  %5 = kerf.add %residual, %2 : !x
  %6 = kerf.add %5, %4 : !x
  return %6 : !x
}
"""

# The ranks of @main, with the collectives that the planner does not use yet.
BY_HAND = """
!x = tensor<?x3x2xf32>
func.func @main(%x: !x, %table: tensor<3x2xf32>, %ids: tensor<?x3xi64>) -> !x {
  %0 = kerf.embedding %table[%ids] : (tensor<3x2xf32>, tensor<?x3xi64>) -> !x
  %1 = kerf.mul %0, %x : !x
  return %1 : !x
}
""" + "".join(
    f"""
func.func @rank{rank}(%x: !x, %table: tensor<3x2xf32>, %ids: tensor<?x3xi64>) -> !x
    attributes {{kerf.mesh = {{tp = 2}}, kerf.original = @main, kerf.rank = {rank}}} {{
  %rows = kerf.slice %table dim 0 [{share}] : tensor<3x2xf32> -> tensor<{n}x2xf32>
  %0 = kerf.embedding %rows[%ids] {{first_row = {2 * rank}}}
      : (tensor<{n}x2xf32>, tensor<?x3xi64>) -> !x
  %1 = kerf.reduce_scatter %0 dim 1 counts [2, 1] : !x -> tensor<?x{n}x2xf32>
  %2 = kerf.slice %x dim 1 [{share}] : !x -> tensor<?x{n}x2xf32>
  %3 = kerf.mul %1, %2 : tensor<?x{n}x2xf32>
  %4 = kerf.all_gather %3 dim 1 counts [2, 1] : tensor<?x{n}x2xf32> -> !x
  return %4 : !x
}}
"""
    for rank, (share, n) in enumerate([("0:2", 2), ("2:3", 1)])
)


@pytest.fixture
def command(bundle, tmp_path):
    def prepare(text, inputs, *flags):
        (tmp_path / "model.mlir").write_text(text)
        save_file({f"input.{index}": x for index, x in enumerate(inputs)}, tmp_path / "in")
        files = ["--inputs", tmp_path / "in", "--outputs", tmp_path / "out"]
        return "kerf-run", bundle(tmp_path / "model.mlir", *flags), *files

    return prepare


@pytest.mark.parametrize(("tp", "rows"), [(1, 5), (3, 5), (9, 1), (2, 0)])
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_weights_as_arguments(tp, rows, target, command, tmp_path):
    inputs = [torch.randn(shape) for shape in [(rows, 6), (rows, 6), (7, 6), (7, 6), (6,)]]
    call(*command(MODEL, inputs, "--mesh", f"tp={tp}", "--target", target))
    x, residual, up, down, bias = inputs
    want = residual + (x @ up.T).relu() @ down + bias + x @ down.T @ up
    torch.testing.assert_close(load_file(tmp_path / "out")["y"], want)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_ranks_written_by_hand(target, command, tmp_path):
    x, table, ids = torch.randn(4, 3, 2), torch.randn(3, 2), torch.randint(3, (4, 3))
    call(*command(BY_HAND, [x, table, ids], "--target", target))
    torch.testing.assert_close(load_file(tmp_path / "out")["output.0"], table[ids] * x)


@pytest.mark.parametrize("rows", [1, 4])
def test_dynamic_sizes_that_do_not_fit(rows, command, tmp_path):
    inputs = [torch.randn(shape) for shape in [(rows, 6), (5, 6), (7, 6), (7, 6), (6,)]]
    message = refusal(*command(MODEL, inputs, "--mesh", "tp=3"))
    assert f"add@11: its operands need the same size, and have 5 and {rows}" in message
    assert not (tmp_path / "out").exists()


MEASURED = """
func.func @main(%x: tensor<?xi64>, %n: tensor<i64>) -> (tensor<?xi64>, tensor<?x?xi64>) {
  %0 = kerf.reduce sum %x dim 0 : tensor<?xi64> -> tensor<1xi64>
  %1 = kerf.reshape %0 : tensor<1xi64> -> tensor<i64>
  %2 = kerf.iota %1 : (tensor<i64>) -> tensor<?xi64>
  %3 = kerf.broadcast %2, %n : (tensor<?xi64>, tensor<i64>) -> tensor<?x?xi64>
  return %2, %3 : tensor<?xi64>, tensor<?x?xi64>
}
"""


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_sizes_that_only_the_device_knows(target, command, tmp_path):
    flags = ["--mesh", "tp=2", "--target", target]
    call(*command(MEASURED, [torch.tensor([3, 40]), torch.tensor(2)], *flags))
    got = load_file(tmp_path / "out")
    torch.testing.assert_close(got["output.1"], torch.arange(43).expand(2, 43))
    negative = [torch.tensor([3, -4]), torch.tensor(2)]
    assert "iota@5: a size is negative" in refusal(*command(MEASURED, negative, *flags))


def test_more_rows_than_a_step_of_tokens_has(command, tmp_path):
    x, table, ids = torch.randn(33000, 3, 2), torch.randn(3, 2), torch.randint(3, (33000, 3))
    call(*command(BY_HAND, [x, table, ids], "--target", "cuda"))
    torch.testing.assert_close(load_file(tmp_path / "out")["output.0"], table[ids] * x)


@pytest.mark.parametrize("rows", [0, 1, 7])
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_replicas_share_out_the_batch(rows, target, command, tmp_path):
    inputs = [torch.randn(shape) for shape in [(rows, 6), (rows, 6), (7, 6), (7, 6), (6,)]]
    call(*command(MODEL, inputs, "--mesh", "tp=2,dp=3", "--target", target))
    x, residual, up, down, bias = inputs
    want = residual + (x @ up.T).relu() @ down + bias + x @ down.T @ up
    torch.testing.assert_close(load_file(tmp_path / "out")["y"], want)
