"""The commands that put a model to work."""

import json
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import stillhouse
from stillhouse.cli.app import KEY, AsJson, Choices, Examples, Judge, JudgeUrl, Keys, Model, Schema, app, for_api, leads
from stillhouse.cli.head_scores import condensed
from stillhouse.errors import InputError
from stillhouse.terminal import console


@app.command()
def label(
    context: typer.Context,
    model: Model,
    data: Annotated[str, typer.Argument(metavar="DATA", help="Prompts, a manifest, or a folder of audio or images.")],
    output: Annotated[str, typer.Option(metavar="FILE", help="The .jsonl file to write.")],
    overrides: Keys = None,
    prompt: Annotated[str, typer.Option(help="Asked of each image, and put before each row's own question.")] = "",
    max_new_tokens: Annotated[int, typer.Option(help="An answer that needs more is rejected.")] = 512,
    max_repetition: Annotated[float, typer.Option(help="The largest share of repeated word 4-grams.")] = 0.5,
    min_confidence: Annotated[float, typer.Option(help="The lowest geometric mean of token probabilities.")] = 0.0,
    max_wer: Annotated[float | None, typer.Option(help="The highest word error rate against a reference.")] = None,
    choices: Choices = None,
    schema: Schema = None,
    logprobs: Annotated[int, typer.Option(metavar="K", help="Keep the K likeliest tokens at each position.")] = 0,
    examples: Examples = None,
    retries: Annotated[int, typer.Option(metavar="N", help="Sample up to N more answers for a rejected row.")] = 0,
    new_inputs: Annotated[int, typer.Option(metavar="N", help="Also write and answer N inputs like DATA's.")] = 0,
    held_out: Annotated[str | None, typer.Option(metavar="FILE", help="Rows that no new input may resemble.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write a model's answers or transcripts as training data. Run it again to resume, or to filter anew.

    With model.url=http://localhost:8080/v1, MODEL is a model on that OpenAI-compatible server.
    teacher.prompt="..." is an instruction that the model reads and the rows do not keep.
    """
    _show(stillhouse.label(**for_api(context)), as_json)


@app.command("eval")
def evaluate(
    context: typer.Context,
    model: Model,
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, folder, glob or hub data set.")],
    overrides: Keys = None,
    predictions: Annotated[str | None, typer.Option(metavar="FILE", help="Write every answer to this .jsonl.")] = None,
    choices: Choices = None,
    schema: Schema = None,
    examples: Examples = None,
    judge: Judge = None,
    judge_url: JudgeUrl = None,
    as_json: AsJson = False,
) -> None:
    """Score a model on data. With teacher.name=..., also give its distance from that teacher.

    With model.url=... or teacher.url=..., that model is on an OpenAI-compatible server. --choices, --schema and
    --examples instruct it as in `label`.
    """
    from stillhouse.run.metrics import finite

    metrics = finite(stillhouse.evaluate(**for_api(context)))
    if leads():
        _show(metrics, as_json)


def _show(metrics: dict[str, Any], as_json: bool) -> None:
    from stillhouse.config.loading import flatten
    from stillhouse.run.metrics import unit_of

    if as_json:
        print(json.dumps(metrics))
        return
    for name, value in flatten(condensed(metrics)).items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):  # a sample, or one of the worst clips
                fields = [f"{field}: {text}".replace("\n", "\n    ") for field, text in item.items()]
                print(f"{name}:", *fields, sep="\n  ")
            elif name != "accuracy_per":
                print(f"{name}: {item:.4f}{unit_of(name, metrics)}" if isinstance(item, float) else f"{name}: {item}")


@app.command()
def predict(
    model: Model,
    inputs: Annotated[
        list[str] | None, typer.Argument(metavar="INPUT ... [key=value ...]", help="Prompts, media or files of rows.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in an output.")] = 256,
    system: Annotated[str | None, typer.Option(help="The system message of chats that have none.")] = None,
    temperature: Annotated[float, typer.Option(help="Above 0, a text model samples.")] = 0.0,
    top_p: Annotated[float, typer.Option(help="Sample from the likeliest tokens that make up this mass.")] = 1.0,
    seed: Annotated[int, typer.Option(help="Decides the samples.")] = 0,
    beams: Annotated[int, typer.Option(help="Above 1, a speech model uses beam search.")] = 1,
    subtitles: Annotated[str | None, typer.Option(metavar="srt|vtt", help="Give a recording's timed cues.")] = None,
    interactive: Annotated[bool, typer.Option("--interactive", "-i", help="Answer each line that is typed.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object per input.")] = False,
    output: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Write a .csv, .jsonl, .srt or .vtt file, or subtitles into a folder."),
    ] = None,
    plot: Annotated[
        str | None, typer.Option(metavar="FILE", help="With vision.stride: draw the probability over time.")
    ] = None,
) -> None:
    """Print a model's output for each input. --json and --output give a classifier's probabilities too."""
    from stillhouse.commands.answer_file import (
        answer_row,
        subtitle_files,
        subtitles_for,
        write_answers,
        write_subtitles,
    )
    from stillhouse.commands.use import predictions
    from stillhouse.tasks.text.predicting import Decoding

    overrides = [word for word in inputs or [] if KEY.match(word)]
    inputs = [word for word in inputs or [] if not KEY.match(word)]
    decoding = Decoding(system, temperature, top_p, seed, beams, subtitles_for(output, subtitles))
    if interactive and (inputs or output):
        raise InputError("--interactive answers what is typed. Remove it, or the inputs and --output.")
    if not (inputs or interactive):
        raise InputError("predict needs at least one input after the model, or --interactive.")
    if interactive:
        answers = _typed(model, overrides, vars(decoding) | {"max_new_tokens": max_new_tokens})
    else:
        answers = predictions(model, inputs, overrides, max_new_tokens, decoding)
    if plot:
        from stillhouse.reporting.timeline import plotted

        answers = plotted(answers, plot)
    if output and decoding.subtitles and (files := subtitle_files(inputs, output, decoding.subtitles)):
        for path in write_subtitles(answers, files):
            print(f"The subtitles are in {path}", flush=True)
        return
    if output:
        print(f"{write_answers(answers, output):,} answers are in {output}")
        return
    for given, answer in answers:
        print(json.dumps(answer_row(given, answer)) if as_json else answer, flush=True)


def _typed(name: str, overrides: list[str], options: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each line of standard input with its answer. A chat model remembers the turns, until an empty line."""
    model, turns = stillhouse.load(name, overrides), list[dict[str, str]]()
    if is_typed := sys.stdin.isatty():
        console.print(f"Ctrl-D ends.{' An empty line begins a new chat.' * model.converses}")
    while True:
        console.print("> " * is_typed, end="")
        if not (line := sys.stdin.readline()):
            return
        if not (text := line.strip()):
            turns = []
            continue
        asked = [*turns, {"role": "user", "content": text}]
        try:
            answer = model(asked if model.converses and turns else text, **options)
        except InputError as error:
            if not is_typed:
                raise
            console.print(str(error))
            continue
        turns = [*asked, {"role": "assistant", "content": str(answer)}]
        yield from ((text, one) for one in (answer if isinstance(answer, list) else [answer]))
        options["seed"] += 1
