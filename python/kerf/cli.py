"""The `kerf` command: generate, serve, compile and export, with hub names."""

import argparse
import os
import re
import subprocess
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

from kerf import __version__, frontends, planning
from kerf.engine import RequestOptions
from kerf.errors import KerfError
from kerf.files import parse_json, read_text, replacing
from kerf.loading import load
from kerf.tools import find_tool, run_tool

EXAMPLES = {
    "generate": 'kerf generate HuggingFaceTB/SmolLM2-135M-Instruct --mesh tp=2 "What is a kerf?"',
    "serve": "kerf serve HuggingFaceTB/SmolLM2-135M-Instruct --mesh tp=2 --port 8000",
    "compile": "kerf compile Qwen/Qwen2.5-7B --mesh tp=8",
    "export": "kerf export HuggingFaceTB/SmolLM3-3B -o model.mlir",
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


def _size(text: str) -> int:
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])i?)?B?", text.strip(), re.I)):
        raise argparse.ArgumentTypeError(f"'{text}' is not a size, such as 512M or 2G")
    return int(float(size[1]) * 1024 ** " KMGT".index((size[2] or " ").upper()))


def _biases(text: str) -> dict[int, float]:
    try:
        pairs = [entry.split("=") for entry in text.split(",")]
        return {int(token): float(bias) for token, bias in pairs}
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"'{text}' is not a list of ID=BIAS, such as 13=2.5,50=-inf"
        ) from None


class _CompileHelp(argparse.Action):
    """Lists kerf-compile's options, which `kerf compile` passes on."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        own, _break, example = parser.format_help().partition("\nExample:")
        theirs = run_tool("kerf-compile", ["--help"])
        options = theirs[theirs.index("  -o ") : theirs.index("\nExample:")]
        print(f"{own}\nAs for kerf-compile:\n{options}\nExample:{example}", end="")
        parser.exit()


def _add_loading(add: Callable[..., object]) -> None:
    """The options of `kerf.load`."""
    add("--mesh", type=_mesh, metavar="tp=N", help="the ranks along each axis (default: tp=1)")
    add("--target", type=str.lower, choices=("cpu", "cuda"), help="default: cuda, given the GPUs")
    add("--dtype", metavar="f32|bf16|f16", help="default: the checkpoint's")
    add("--quantize", metavar="int4|fp8", help="quantise the weights as they load")
    for flag, metavar in planning.FLAGS.items():
        if metavar:
            kind = {"N": int, "N,N,...": _ids}.get(metavar, str)
            add(f"--{flag}", type=cast(Any, kind), metavar=metavar, help="as for kerf-compile")
        else:
            add(f"--{flag}", action="store_true", help="as for kerf-compile")
    add("--weights", metavar="DIR", help="as for kerf-run")
    add("--gpus", type=_ids, metavar="IDS", help="as for kerf-run")
    for limit in ("threads", "max-context", "step-tokens"):
        add(f"--{limit}", type=int, metavar="N", help="as for kerf-run")
    add("--timeout", dest="timeout_seconds", type=float, metavar="SECONDS", help="as for kerf-run")
    add("--kv-memory", type=_size, metavar="SIZE", help="as for kerf-run")
    for choice in ("prefix-cache", "timed-chunks"):
        add(f"--{choice}", action=argparse.BooleanOptionalAction, help="default: on")
    add("--speculate", metavar="ngram|MODEL|off", help="default: ngram on the CPU, off on CUDA")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "kerf",
        description="Shards a transformer over any number of devices, and runs it.",
        epilog="Examples:\n  " + "\n  ".join(EXAMPLES.values()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"kerf {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str, **settings: Any) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=f"Example:\n  {EXAMPLES[name]}",
            formatter_class=parser.formatter_class,
            argument_default=argparse.SUPPRESS,
            **settings,
        )
        command.add_argument("--version", action="version", version=f"kerf {__version__}")
        command.add_argument("model", help="a name on the Hugging Face hub, or a path")
        command.add_argument("--revision", metavar="REV", help="a branch, tag or commit on the hub")
        command.add_argument(
            "--frontend", type=str.lower, choices=frontends.NAMES, default="auto",
            help="default: an importer if one can, else the export of transformers' code",
        )  # fmt: skip
        return command

    add = add_command("generate", "Continue a text, or answer a message.").add_argument
    add("prompt")
    _add_loading(add)
    add("--max-new-tokens", type=int, metavar="N", help="default: 256")
    add("--min-new-tokens", type=int, metavar="N", help="default: the model's")
    add("--temperature", type=float, metavar="T", help="sample (default: 0, greedy)")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest that add up to P")
    add("--min-p", type=float, metavar="P", help="drop tokens under P times the likeliest")
    add("--seed", type=int, metavar="N", help="default: a fresh one")
    add("--repetition-penalty", type=float, metavar="X", help="default: the model's; 1 is off")
    add("--no-repeat-ngram-size", type=int, metavar="N", help="default: the model's; 0 is off")
    add("--presence-penalty", type=float, metavar="X", help="taken off a generated token's logit")
    add("--frequency-penalty", type=float, metavar="X", help="the same, for each time it came")
    add("--logit-bias", type=_biases, metavar="ID=BIAS,...", help="-inf bans a token")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--ignore-eos", action="store_true", help="always generate the full count")
    add("--raw", dest="chat", action="store_false", help="do not apply the chat template")
    add("--tools", type=Path, metavar="FILE", help="a JSON array of tools for the chat template")
    add("--chat-template-kwargs", metavar="JSON", help="such as '{\"enable_thinking\": false}'")
    add("--json-schema", type=Path, metavar="FILE", help="answer with JSON that follows it")
    add = add_command("serve", "Serve a model over OpenAI's HTTP interface.").add_argument
    add("--host", metavar="ADDRESS", help="default: 127.0.0.1; any other needs a key")
    add("--port", type=int, metavar="N", help="default: 8000; 0 takes a free one")
    add("--api-key", metavar="KEY", help="what clients must send (default: $KERF_API_KEY)")
    add("--no-api-key", action="store_true", help="let anyone who reaches the address use it")
    add("--served-model-name", dest="name", metavar="NAME", help="default: the model as given")
    add("--max-batch", type=int, metavar="N", help="as for kerf-run")
    add("--max-requests", type=int, metavar="N", help="that run or wait (default: 1024)")
    add(
        "--max-body-size",
        type=_size,
        metavar="SIZE",
        help="default: 1M, and 64 for each token of context",
    )
    add(
        "--drain-seconds",
        type=float,
        metavar="S",
        help="for open requests, at SIGTERM (default: 60)",
    )
    _add_loading(add)
    summary = "Shard a model and print the plan. Options follow the model."
    add = add_command("compile", summary, add_help=False, allow_abbrev=False).add_argument
    add("-h", "--help", action=_CompileHelp, nargs=0, help="show this help message and exit")
    # These two also matter to the export. The help lists them among kerf-compile's options.
    add("--dtype", default=None, help=argparse.SUPPRESS)
    add("--weights", type=Path, default=None, help=argparse.SUPPRESS)
    add = add_command("export", "Write a model's IR, for kerf-opt and kerf-compile.").add_argument
    add(
        "-o",
        dest="output",
        type=Path,
        default=None,
        metavar="FILE",
        help="default: standard output",
    )
    add("--dtype", default=None, metavar="f32|bf16|f16", help="default: the checkpoint's")
    add("--weights", type=Path, default=None, metavar="DIR", help="has the names, for a config")
    return parser


def _compile(options: argparse.Namespace, rest: list[str]) -> int:
    makes_bundle = any(word.startswith("-o") for word in rest)
    revision = getattr(options, "revision", None)
    model = frontends.resolve(options.model, options.weights, revision, makes_bundle=makes_bundle)
    with frontends.compiler_input(
        model, options.frontend, options.dtype, options.weights, makes_bundle=makes_bundle
    ) as given:
        return subprocess.run([find_tool("kerf-compile"), *given, *rest], check=False).returncode


def _export(options: argparse.Namespace) -> int:
    # The names of the weights are the checkpoint's, so they are fetched too.
    revision = getattr(options, "revision", None)
    model = frontends.resolve(options.model, options.weights, revision, makes_bundle=True)
    if frontends.is_ir(model):
        raise KerfError(f"{model} is neither a folder nor a config; kerf-compile reads IR as it is")
    text = frontends.export_ir(model, options.frontend, options.dtype, options.weights) or run_tool(
        "kerf-translate",
        ["--import-hf", model.absolute(), *[f"--dtype={options.dtype}"] * bool(options.dtype)],
    )
    if options.output in (None, Path("-")):
        sys.stdout.write(text)
        return 0
    with replacing(options.output) as (staged,):
        try:
            staged.write_text(text, "utf-8")
        except OSError as error:
            raise KerfError(f"cannot write {options.output}: {error.strerror}") from error
    return 0


def _generate(options: argparse.Namespace) -> int:
    given = vars(options)
    model, prompt = given.pop("model"), given.pop("prompt")
    del given["command"]
    request = {name: given.pop(name) for name in RequestOptions.__annotations__ if name in given}
    if file := request.get("tools"):
        request["tools"] = parse_json(read_text(file), list, file)
    if file := request.get("json_schema"):
        request["json_schema"] = parse_json(read_text(file), dict, file)
    if (variables := request.get("chat_template_kwargs")) is not None:
        request["chat_template_kwargs"] = parse_json(variables, dict, "--chat-template-kwargs")
    with load(model, **given) as engine:
        if engine.rank != 0:
            engine.serve()
            return 0
        for piece in engine.stream(prompt, **request):
            print(piece, end="", flush=True)
        print()
    return 0


def _serve(options: argparse.Namespace) -> int:
    try:
        from kerf.serving.running import serve
    except ImportError as error:
        raise KerfError(f"kerf serve needs {error.name}: pip install 'kerf[serve]'") from error
    given = vars(options)
    del given["command"]
    serve(**given)
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    warnings.showwarning = lambda text, *_, **__: print(f"\nkerf: warning: {text}", file=sys.stderr)
    try:
        options, rest = parser.parse_known_args(arguments)
        if rest and options.command != "compile":
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        if options.command == "generate":
            return _generate(options)
        if options.command == "serve":
            return _serve(options)
        return _export(options) if options.command == "export" else _compile(options, rest)
    except KerfError as error:
        print(f"kerf: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has seen enough. Without this, Python's last flush would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
