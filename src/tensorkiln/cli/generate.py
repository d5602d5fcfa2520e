"""`tensorkiln generate`."""

import sys
from dataclasses import fields
from pathlib import Path
from typing import Annotated

import typer

from tensorkiln.cli import options
from tensorkiln.cli.compile_flags import compiles
from tensorkiln.cli.display import show_progress
from tensorkiln.compiler.options import Effect, Options, PublicOptions
from tensorkiln.core.errors import InputError
from tensorkiln.text.language_model import DECIDED_OPTIONS, LanguageModel, load
from tensorkiln.text.parts import files_to_keep, is_saved_model
from tensorkiln.text.sampling import Sampling
from tensorkiln.text.session import Usage

_INTERRUPTED = 130


@compiles(Effect.GRAPH, Effect.KERNELS, without=(*DECIDED_OPTIONS, "rewrite_budget"))
def command(
    source: Annotated[
        str, typer.Argument(metavar="MODEL", help="hf:ORG/REPO, or a folder: a checkpoint, an export or a saved model.")
    ],
    settings: Options,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="Text, - for standard input, or a sound file for Whisper.")
    ] = None,
    folder: Annotated[Path | None, typer.Option("--output", "-o", metavar="DIR", help="Save the model here.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=0, metavar="N", help="Default: 512, or all of a sound.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, metavar="X", help="0 takes the likeliest token.")] = None,
    top_k: Annotated[int | None, typer.Option(min=0, metavar="N", help="Sample among the N likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1, metavar="X", help="Sample within this share.")] = None,
    repetition_penalty: Annotated[float | None, typer.Option(min=0, metavar="X", help="1 is no penalty.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, metavar="N", help="Makes sampling repeatable.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    language: Annotated[str | None, typer.Option(metavar="CODE", help="Of a sound. Default: detected.")] = None,
    tokenizer: Annotated[str | None, typer.Option(metavar="DIR", help="Or hf:ORG/REPO. Default: the model's.")] = None,
    context: Annotated[int | None, typer.Option(metavar="N", help="The most tokens. Default: the model's.")] = None,
    threads: options.Threads = None,
) -> None:
    """Generate text with a language model. Settings of sampling that are not given are the model's own."""
    if prompt is None and folder is None:
        raise typer.BadParameter("give a prompt, or --output to only compile the model")
    if prompt == "-":
        prompt = sys.stdin.read()
    if prompt == "":
        raise InputError("the prompt is empty")
    # These refuse a wrong setting or folder before the compile.
    shares = {"temperature": temperature, "top_p": top_p, "repetition_penalty": repetition_penalty}
    Sampling(top_k=top_k or 0, **{name: value for name, value in shares.items() if value is not None})
    if folder:
        files_to_keep(folder)
    model = _open(source, settings, tokenizer, context, threads)
    if folder:
        model.save(folder)
        print(f"Saved the language model in {folder}.", file=sys.stderr)
    if prompt is None:
        return
    session = model.session()
    pieces = session.generate(
        prompt,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        chat=False if raw else None,
        language=language,
    )
    try:
        for piece in pieces:
            print(piece, end="", flush=True)
    except KeyboardInterrupt:
        raise typer.Exit(_INTERRUPTED) from None
    finally:
        print(flush=True)
        print(_summary(session.usage), file=sys.stderr)


def _open(
    source: str, settings: Options, tokenizer: str | None, context: int | None, threads: int | None
) -> LanguageModel:
    given = {x.name: value for x in fields(PublicOptions) if (value := getattr(settings, x.name)) != x.default}
    if is_saved_model(source):
        if given or tokenizer or context:
            raise typer.BadParameter(f"{source} is compiled already, so it takes no option that says how to compile")
        return load(source, threads=threads, share_weights=True)
    from tensorkiln.text.compiling import compile_parts

    with show_progress() as progress:
        return LanguageModel(compile_parts(source, tokenizer, context, threads, given, progress))


def _summary(usage: Usage) -> str:
    speed = f" at {usage.steps / usage.step_seconds:.1f} tokens a second" if usage.steps else ""
    count = "1 token" if usage.tokens == 1 else f"{usage.tokens} tokens"
    return f"{count}{speed}, after a prompt of {usage.prompt_tokens} in {usage.prompt_seconds:.2f} s."
