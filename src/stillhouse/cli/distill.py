"""The `distill` command."""

import json
from typing import Annotated, Any

import typer

import stillhouse
from stillhouse.cli.app import AsJson, Choices, Examples, Judge, JudgeUrl, Keys, Schema, app, for_api

# Scores that are shown beside the main one, where the job has them.
OTHERS = ("valid_json", "fits_schema", "exact_match", "call_name_accuracy", "false_calls", "f1", "cer", "recall_1")
WIDTH = 120


@app.command()
def distill(
    context: typer.Context,
    teacher: Annotated[str, typer.Argument(metavar="TEACHER", help="A hub id or folder, or a name at teacher.url.")],
    data: Annotated[str, typer.Argument(metavar="DATA", help="Inputs, with or without answers.")],
    output: Annotated[str, typer.Option(metavar="DIR", help="The job's folder. The student goes in DIR/model.")],
    overrides: Keys = None,
    size: Annotated[str | None, typer.Option(metavar="S", help="Prune to 0.6, or to 80M. Default: half.")] = None,
    student: Annotated[str | None, typer.Option(metavar="MODEL", help="Train this model instead.")] = None,
    keep: Annotated[float, typer.Option(help="The share of the teacher's score that is needed to ship.")] = 0.97,
    minutes: Annotated[float | None, typer.Option(metavar="N", help="The most time to spend on training.")] = None,
    test: Annotated[str | None, typer.Option(metavar="FILE", help="Rows to judge on. Default: held out.")] = None,
    inputs: Annotated[str | None, typer.Option(metavar="FILE", help="More inputs, for the teacher to answer.")] = None,
    prompt: Annotated[str, typer.Option(help="Put before each input, for both models. It is saved.")] = "",
    choices: Choices = None,
    schema: Schema = None,
    examples: Examples = None,
    logprobs: Annotated[int, typer.Option(metavar="K", help="Learn from the teacher's K likeliest tokens.")] = 0,
    new_inputs: Annotated[int, typer.Option(metavar="N", help="Have the teacher write N inputs like DATA's.")] = 0,
    max_new_tokens: Annotated[int, typer.Option(help="The most tokens in an answer.")] = 256,
    tune_teacher: Annotated[
        bool | None, typer.Option(help="Fine-tune the teacher first. Default: if it lacks the head or the task.")
    ] = None,
    judge: Judge = None,
    judge_url: JudgeUrl = None,
    format: Annotated[str | None, typer.Option(help="Also export as gguf, onnx or ctranslate2.")] = None,
    quantize: Annotated[str | None, typer.Option(metavar="TYPE", help="As for `export`.")] = None,
    plan: Annotated[bool, typer.Option("--plan", help="Show the plan and the estimate, and stop.")] = False,
    as_json: AsJson = False,
) -> None:
    """Make a small student from a teacher, and say whether to ship it. The same command again resumes.

    With teacher.url=http://localhost:8080/v1, TEACHER is a model on that OpenAI-compatible server.
    teacher.prompt="..." is an instruction that only the teacher reads. Other keys are those of `train`.
    """
    verdict = stillhouse.distill(**for_api(context))
    if as_json:
        print(json.dumps(verdict))
    elif not plan:
        show_verdict(verdict)


def show_verdict(verdict: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table

    from stillhouse.commands.distill.judging import summary

    metric, metrics = verdict["metric"], verdict["metrics"]
    others = [name for name in OTHERS if name in metrics["student"] and name != metric]
    table = Table("Model", metric, *others, "Parameters", "Speed")
    speed = verdict["speedup"] and f"{verdict['speedup']:.1f}x"
    teacher = "Teacher, fine-tuned" if verdict["teacher_tuned"] else "Teacher"
    for role, name, score, parameters, pace in (
        ("teacher", teacher, verdict["teacher_score"], verdict["teacher_parameters"], speed and "1.0x"),
        ("student", "Student", verdict["score"], verdict["parameters"], speed),
        ("undistilled", "Student, not distilled", verdict["undistilled_score"], verdict["parameters"], speed),
        ("baseline", "Trivial baseline", verdict["baseline_score"], None, None),
    ):
        if score is not None:
            own = metrics.get(role, {})
            cells = [f"{own[other]:.3f}" if other in own else "" for other in others]
            table.add_row(name, f"{score:.3f}", *cells, f"{parameters / 1e6:,.1f}M" if parameters else "", pace or "")
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    console.width = max(console.width, WIDTH)  # or the metrics' names would be cut
    console.print(table)
    console.print(summary(verdict), style="bold")
    if verdict["remedy"]:
        console.print(verdict["remedy"])
    console.print(f"The student is in {verdict['model']}, and its answers in {verdict['predictions']['student']}")
    if "export" in verdict:
        console.print(f"Its export is in {verdict['export']['output']}")
