"""The `export` and `convert` commands."""

import json
import signal
import sys
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import typer

import stillhouse
from stillhouse.cli.app import AsJson, Keys, app, for_api

QUANTIZE = (
    "merged: bf16, fp16. gguf: f16, q8_0, q4_k_m and others. ctranslate2: float16, int8. onnx: int8. Default: 32 bits."
)


@app.command()
def export(
    context: typer.Context,
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run, model or adapter folder, or a hub id.")],
    format: Annotated[
        Literal["merged", "gguf", "ctranslate2", "onnx"],
        typer.Option(help="For transformers, for llama.cpp and Ollama, for faster-whisper, or for onnxruntime."),
    ],
    output: Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder.")],
    overrides: Keys = None,
    quantize: Annotated[str | None, typer.Option(metavar="TYPE", help=QUANTIZE)] = None,
    data: Annotated[str | None, typer.Option(metavar="FILE", help="Inputs to compare on. Default: the run's.")] = None,
    upload: Annotated[str | None, typer.Option(metavar="OWNER/NAME", help="Send it to the hub, as private.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write a model for another runtime, load it there, and compare it with the trained one."""
    # As an exception, SIGTERM too stops llama-server and removes what was half written.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        metrics = stillhouse.export(**for_api(context))
    finally:
        signal.signal(signal.SIGTERM, before)
    print(json.dumps(metrics) if as_json else "\n".join((_scored_lines if format == "onnx" else _lines)(metrics)))
    if upload and not as_json:
        print(f"It is uploaded to {metrics['uploaded']}")


@app.command()
def convert(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model or adapter folder, or a hub id.")],
    output: Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder.")],
    revision: Annotated[str | None, typer.Option(help="For a hub id: a branch, tag or commit.")] = None,
) -> None:
    """Copy a model whose weights are in .bin files to safetensors, without running any code in them."""
    from stillhouse.commands.convert import convert

    print(f"The model is in {convert(model, output, revision)}")


def _scored_lines(metrics: dict[str, Any]) -> Iterator[str]:
    yield f"On {metrics['samples']:,} {metrics['data']}, onnxruntime's outputs are within {metrics['difference']:.1e}."
    stages = {
        "transformers": metrics["trained"],
        "ONNX": metrics,
        f"ONNX {metrics['quantize']}": metrics.get("quantized"),
    }
    for name, stage in stages.items():
        if stage:
            score = f"{metrics['metric']} {stage['score']:.4f}  " if "score" in stage else ""
            yield f"  {name:<14}{score}{stage['megabytes']:8,.1f} MB {stage['milliseconds']:8,.1f} ms a row"
    if "baseline_score" in metrics:
        yield f"  {'baseline':<14}{metrics['metric']} {metrics['baseline_score']:.4f}"
    yield f"The export is in {metrics['output']}"


def _lines(metrics: dict[str, Any]) -> Iterator[str]:
    samples, same = metrics["samples"], metrics.get("identical")
    found = f"logits within {metrics['difference']:.1e} on {samples} samples"
    if same is not None:
        found = f"the same output for {same} of {samples} samples" + (", ties in the rest" if same < samples else "")
        found += f", log-probabilities within {metrics['difference']:.1e}"
    yield f"Unquantised ({metrics['megabytes']:,.1f} MB) in {metrics['runtime']}: {found}."
    if (unpadded := metrics.get("identical_unpadded", samples)) < (same or 0):
        yield (
            f"Unless clips are padded with silence to 30 s, as in training, only {unpadded} of {samples} are the same: "
            "faster-whisper pads in another way."
        )
    if small := metrics.get("quantized"):
        effects = {
            "identical": lambda count: f"the same output for {count} of {samples} samples",
            "agreement": lambda share: f"the same next token at {share:.1%} of positions",
            "kl": lambda kl: f"KL {kl:.2g}",
            "wer": lambda wer: f"WER {wer:.1%} against the trained model's transcripts",
        }
        found = ", ".join(say(small[name]) for name, say in effects.items() if name in small)
        yield f"As {metrics['quantize']} ({small['megabytes']:,.1f} MB): {found}."
    yield f"The export is in {metrics['output']}"
