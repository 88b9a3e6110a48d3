"""The commands that put a model to work."""

import json
from typing import Annotated, Any

import typer

from stillhouse.cli.app import KEY, AsJson, Choices, Examples, Judge, JudgeUrl, Keys, Model, Schema, app, leads
from stillhouse.cli.head_scores import condensed
from stillhouse.errors import InputError


@app.command()
def label(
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
    from stillhouse.commands.label import label

    metrics = label(
        model,
        data,
        overrides or [],
        output=output,
        prompt=prompt,
        max_new_tokens=max_new_tokens,
        max_repetition=max_repetition,
        min_confidence=min_confidence,
        max_wer=max_wer,
        choices=choices,
        schema=schema,
        logprobs=logprobs,
        examples=examples,
        retries=retries,
        new_inputs=new_inputs,
        held_out=held_out,
    )
    _show(metrics, as_json)


@app.command("eval")
def evaluate(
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
    from stillhouse.commands.evaluate import evaluate
    from stillhouse.run.metrics import finite

    asked: dict[str, Any] = {"choices": choices, "schema": schema, "examples": examples}
    found = evaluate(model, data, overrides or [], predictions=predictions, judge=judge, judge_url=judge_url, **asked)
    metrics = finite(found)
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
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT ... [key=value ...]", help="Prompts or files.")],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in an output.")] = 256,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object per input.")] = False,
    output: Annotated[str | None, typer.Option(metavar="FILE", help="Write a .csv or .jsonl file instead.")] = None,
) -> None:
    """Print a model's greedy output for each input. --json and --output give a classifier's probabilities too."""
    from stillhouse.commands.answer_file import answer_row, write_answers
    from stillhouse.commands.use import predictions

    overrides = [word for word in inputs if KEY.match(word)]
    inputs = [word for word in inputs if not KEY.match(word)]
    if not inputs:
        raise InputError("predict needs at least one input after the model.")
    answers = predictions(model, inputs, overrides, max_new_tokens)
    if output:
        print(f"{write_answers(answers, output):,} answers are in {output}")
        return
    for given, answer in answers:
        print(json.dumps(answer_row(given, answer)) if as_json else answer, flush=True)
