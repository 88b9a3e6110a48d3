"""A classifier, regressor, tagger or embedding model as an ONNX graph, run in onnxruntime on the user's rows."""

import logging
import shutil
import time
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from stillhouse.data.example import Example
from stillhouse.errors import InputError, StillhouseError, first_line
from stillhouse.exporting import int8
from stillhouse.exporting.comparison import Mismatch, megabytes
from stillhouse.exporting.merged import TOLERANCE, Merged
from stillhouse.exporting.samples import Samples
from stillhouse.models.classifier import head_modules
from stillhouse.tasks import Task
from stillhouse.tasks.heads.base import HeadTask
from stillhouse.tasks.heads.predicting import in_batches
from stillhouse.terminal import progress, silenced

log = logging.getLogger(__name__)

RUNTIME, FILE, OPSET = "onnxruntime", "model.onnx", 17
ROWS, TIMED_ROWS = 5000, 20  # the most that are scored, and that are timed
NOTABLE_LOSS = 0.01  # of the score, by quantising

Runner = Callable[[dict[str, Tensor]], Tensor]


class Onnx(Merged):
    name = "onnx"
    quantizations = ("int8",)
    converts = True
    task: HeadTask

    @classmethod
    def suits(cls, task: Task) -> bool:
        return isinstance(task, HeadTask)

    def __init__(self, task: Task, samples: Samples, quantize: str | None) -> None:
        if missing := [name for name in ("onnx", "onnxruntime") if find_spec(name) is None]:
            raise InputError(f"--format onnx needs {missing[0]}. Install it: pip install 'stillhouse[onnx]'")
        super().__init__(task, samples, quantize)
        rows, self.origin = samples.to_score(self.task, ROWS)
        self.rows, self.metric = sorted(rows, key=lambda row: row.size), self.task.metric

    def finish(self, stage: Path, folder: Path, metrics: dict[str, Any]) -> dict[str, Any]:
        graph = _Graph(self.task, self.task.load(self.task.student, torch.float32)).eval()
        (plain := stage / "fp32").mkdir()
        self._trace(graph, plain / FILE)
        wanted, trained = self._measure(graph.run, "transformers")
        found, exported = self._measure(_session(plain / FILE), RUNTIME)
        gap = max((ours - theirs).abs().max().item() for ours, theirs in zip(found, wanted, strict=True))
        if not gap <= TOLERANCE * max(one.abs().max().item() for one in wanted):
            raise Mismatch(RUNTIME, f"an output is off by {gap:.3g}.")

        result = {"runtime": RUNTIME, "samples": len(self.rows), "data": self.origin, "difference": gap}
        result |= {"metric": self.metric} if "score" in trained else {}
        result |= exported | {"megabytes": megabytes(*plain.iterdir())}
        result["trained"] = trained | {"megabytes": metrics["megabytes"]}
        if self.quantize:
            with silenced(), warnings.catch_warnings(action="ignore"):
                int8.quantize(plain / FILE, folder / FILE, list(head_modules(graph.model)))
            small = self._measure(_session(folder / FILE), f"{RUNTIME}, {self.quantize}")[1]
            result["quantized"] = small | {"megabytes": megabytes(*folder.glob(f"{FILE}*"))}
            if trained.get("score", 0) - small.get("score", 0) > NOTABLE_LOSS:
                log.warning(
                    f"{self.quantize} lowers {self.metric} from {trained['score']:.4f} to {small['score']:.4f}. "
                    "If that is too much, export without --quantize."
                )
        else:
            for file in plain.iterdir():
                file.replace(folder / file.name)
        weights = shutil.ignore_patterns("*.safetensors*", plain.name)
        shutil.copytree(stage, folder, ignore=weights, dirs_exist_ok=True)  # the labels' names and the tokenizer
        return result

    def _trace(self, graph: "_Graph", file: Path) -> None:
        """Tracing is over ten times faster than torch.export. A branch that it fixes shows in the comparison."""
        inputs = self.task.collate([self.rows[0], self.rows[len(self.rows) // 2]], None).inputs
        graph.names, by_token = list(inputs), {0: "batch", 1: "length"}
        axes = {name: {0: "batch"} if value.is_floating_point() else by_token for name, value in inputs.items()}
        output = "sentence_embedding" if self.task.head == "embed" else "logits"
        axes[output] = by_token if self.task.head == "tag" else {0: "batch"}
        axes[output] = {0: "batch", 1: "scores"} if self.task.head == "pairs" else axes[output]
        torch.onnx.register_custom_op_symbolic("aten::rms_norm", _rms_norm, OPSET)
        try:
            with silenced(), warnings.catch_warnings(action="ignore"):  # they warn of what the comparison tests
                torch.onnx.export(
                    graph,
                    tuple(inputs.values()),
                    str(file),
                    input_names=graph.names,
                    output_names=[output],
                    dynamic_axes=axes,
                    opset_version=OPSET,
                    dynamo=False,
                )
        except RuntimeError as error:
            raise StillhouseError(
                f"torch cannot write a {type(graph.model).__name__} as ONNX: {first_line(error)}\n"
                "Try model.attention=eager, or --format merged."
            ) from error

    def _measure(self, run: Runner, title: str) -> tuple[list[Tensor], dict[str, Any]]:
        """The outputs for all rows; and their score, with the median time for one row alone."""
        task, outputs, answers = self.task, [], []
        with progress(f"Running in {title}", len(self.rows)) as advance:
            for examples in in_batches(self.rows):
                batch = task.collate(examples, None)
                outputs.append(run(batch.inputs).flatten(0, -2)[batch.positions])
                if not outputs[-1].isfinite().all():
                    raise Mismatch(title, "an output is not finite.")
                answers += task.answers_from(examples, outputs[-1])
                advance(len(answers), "")
        scores = task.score(self.rows, answers)
        names = {"score": self.metric, "baseline_score": f"baseline_{self.metric}"}
        metrics = {ours: scores[name] for ours, name in names.items() if name in scores}
        spread = self.rows[:: max(1, len(self.rows) // TIMED_ROWS)]
        return outputs, metrics | {"milliseconds": median(self._milliseconds(run, row) for row in spread)}

    def _milliseconds(self, run: Runner, row: Example) -> float:
        inputs, began = self.task.collate([row], None).inputs, time.perf_counter()
        run(inputs)
        return 1000 * (time.perf_counter() - began)


class _Graph(nn.Module):
    """The model with positional arguments and one output."""

    def __init__(self, task: HeadTask, model: nn.Module) -> None:
        super().__init__()
        self.task, self.model, self.names = task, model, list[str]()

    def run(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.task.output(self.model, inputs)

    def forward(self, *values: Tensor) -> Tensor:
        return self.run(dict(zip(self.names, values, strict=True)))


def _rms_norm(graph: Any, states: Any, shape: Any, weight: Any, epsilon: Any) -> Any:
    """Over the last axis. ONNX has an operator for it only from opset 23."""
    mean_square = graph.op("ReduceMean", graph.op("Mul", states, states), axes_i=[-1])
    norm = graph.op("Sqrt", graph.op("Add", mean_square, graph.op("CastLike", epsilon, states)))
    return graph.op("Mul", graph.op("Div", states, norm), weight)


def _session(file: Path) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4  # so that times compare
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    names = [one.name for one in session.get_inputs()]

    def run(inputs: dict[str, Tensor]) -> Tensor:
        try:
            return torch.from_numpy(session.run(None, {name: inputs[name].numpy() for name in names})[0])
        except Exception as error:  # onnxruntime's errors share no other base class
            raise Mismatch(RUNTIME, f"it does not run: {first_line(error)}") from error

    return run
