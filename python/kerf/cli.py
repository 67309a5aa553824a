"""The `kerf` command: generate and compile, with hub names."""

import argparse
import os
import subprocess
import sys
import warnings
from collections.abc import Sequence

from kerf import __version__, hub
from kerf.engine import Sampling, load
from kerf.errors import KerfError
from kerf.tools import find_tool

EXAMPLES = {
    "generate": 'kerf generate HuggingFaceTB/SmolLM2-135M-Instruct --mesh tp=2 "What is a kerf?"',
    "compile": "kerf compile Qwen/Qwen2.5-7B --mesh tp=8",
}


def _mesh(text: str) -> dict[str, int]:
    axes = [entry.partition("=") for entry in text.split(",")]
    mesh = {axis.strip(): int(size) for axis, _, size in axes if size.strip().isdecimal()}
    if len(mesh) != len(axes):
        raise argparse.ArgumentTypeError(f"'{text}' is not a list of AXIS=RANKS, such as tp=2")
    return mesh


def _ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"'{text}' is not a list of numbers, such as 0,1"
        ) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "kerf",
        description="Shards a transformer over any number of devices, and runs it.",
        epilog="Examples:\n  " + "\n  ".join(EXAMPLES.values()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"kerf {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=f"Example:\n  {EXAMPLES[name]}",
            formatter_class=parser.formatter_class,
            argument_default=argparse.SUPPRESS,
        )
        command.add_argument("--version", action="version", version=f"kerf {__version__}")
        command.add_argument("model", help="a name on the Hugging Face hub, or a path")
        return command

    add = add_command("generate", "Continue a text, or answer a message.").add_argument
    add("prompt")
    add("--mesh", type=_mesh, metavar="tp=N", help="the ranks along each axis (default: tp=1)")
    add("--target", choices=("cpu", "cuda"), help="default: cuda if there are enough GPUs")
    add("--dtype", choices=("f32", "bf16", "f16"), help="default: the checkpoint's")
    for count in ("devices", "nodes", "min-local-size"):
        add(f"--{count}", type=int, metavar="N", help="as for kerf-compile")
    for shares in ("split", "stages"):
        add(f"--{shares}", type=_ids, metavar="N,N,...", help="as for kerf-compile")
    for name, kind in {"hardware": "NAME|FILE", "memory": "SIZES", "tp-plan": "FILE"}.items():
        add(f"--{name}", metavar=kind, help="as for kerf-compile")
    for switch in (
        "whole-groups",
        "simple-shard",
        "expert-parallel",
        "sequence-parallel",
        "shard-weights",
        "overlap",
    ):
        add(f"--{switch}", action="store_true", help="as for kerf-compile")
    add("--max-new-tokens", type=int, metavar="N", help="default: 256")
    add("--temperature", type=float, metavar="T", help="sample (default: 0, greedy)")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest that add up to P")
    add("--seed", type=int, metavar="N", help="default: 0")
    add("--ignore-eos", action="store_true", help="always generate the full count")
    add("--raw", dest="chat", action="store_false", help="do not apply the chat template")
    add("--weights", metavar="DIR", help="as for kerf-run")
    add("--gpus", type=_ids, metavar="IDS", help="as for kerf-run")
    for limit in ("threads", "max-context", "step-tokens"):
        add(f"--{limit}", type=int, metavar="N", help="as for kerf-run")
    add("--timeout", dest="timeout_seconds", type=float, metavar="SECONDS", help="as for kerf-run")
    add_command("compile", "Run kerf-compile with its options, which follow the model.")
    return parser


def _generate(options: argparse.Namespace) -> int:
    given = vars(options)
    model, prompt = given.pop("model"), given.pop("prompt")
    del given["command"]
    request = {
        name: given.pop(name) for name in [*Sampling.__annotations__, "chat"] if name in given
    }
    with load(model, **given) as engine:
        if engine.rank != 0:
            engine.serve()
            return 0
        for piece in engine.stream(prompt, **request):
            print(piece, end="", flush=True)
        print()
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    if rest and options.command != "compile":
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    warnings.showwarning = lambda text, *_, **__: print(f"\nkerf: warning: {text}", file=sys.stderr)
    try:
        if options.command == "generate":
            return _generate(options)
        model = hub.resolve(options.model, with_weights=any(w.startswith("-o") for w in rest))
        return subprocess.run([find_tool("kerf-compile"), model, *rest], check=False).returncode
    except KerfError as error:
        print(f"kerf: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has seen enough. Without this, Python's last flush would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
