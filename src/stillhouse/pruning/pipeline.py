"""From a teacher to its student: plans the cut, then prunes and refits each part in the order in which they run."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from stillhouse.batch import Batch
from stillhouse.errors import InputError
from stillhouse.pruning.calibration import Calibration
from stillhouse.pruning.examples import Examples
from stillhouse.pruning.importance import choose_layers, choose_neurons
from stillhouse.pruning.planning import SURVEY_TOKENS, VOCABULARY, Planner
from stillhouse.pruning.predictions import Predictor
from stillhouse.pruning.refit import refit
from stillhouse.pruning.request import POSITIONS_PER_SECOND, Request, parameters_for
from stillhouse.pruning.rescaling import rescale
from stillhouse.pruning.stack import Stack, count_parameters, parts_of
from stillhouse.pruning.surgery import (
    keep_experts,
    keep_heads,
    keep_layers,
    keep_neurons,
    keep_tokens,
    keep_window,
    shallow_copy,
)
from stillhouse.pruning.survey import survey
from stillhouse.pruning.tokens import TokenRanking
from stillhouse.pruning.trial import silenced
from stillhouse.pruning.vocabulary import Vocabulary
from stillhouse.tasks import Task
from stillhouse.terminal import progress

log = logging.getLogger(__name__)


@dataclass
class Cut:
    """What stays of one stack."""

    layers: list[int]
    sizes: dict[str, int] = field(default_factory=dict)  # of the axes that get smaller


@dataclass
class Pruned:
    """The student, with nothing that holds on to the teacher's memory."""

    student: Any
    summary: dict[str, Any]
    tokens: list[int] | None  # the old ids of those that stay, if any go
    predictor: Predictor | None  # None where nothing was measured
    batch: Batch | None

    def predict(self, model: Any) -> Tensor:
        """On one example, to compare two copies of the student. A token that is gone reads as its neighbour."""
        assert self.predictor and self.batch
        inputs = dict(self.batch.inputs)
        if self.tokens:
            tokens = torch.tensor(self.tokens, device=self.batch.targets.device)
            for name in inputs.keys() & {"input_ids", "decoder_input_ids"}:
                inputs[name] = torch.searchsorted(tokens, inputs[name].contiguous(), right=True) - 1
        return self.predictor(model, replace(self.batch, inputs=inputs))


class Pruner:
    def __init__(self, task: Task, teacher: Any, request: Request, examples: Examples) -> None:
        self.task, self.teacher, self.request, self.examples = task, teacher, request, examples
        self.student = shallow_copy(teacher)
        if request.window:
            self.student = keep_window(teacher, request.window * POSITIONS_PER_SECOND)
        self.calibration = None
        if examples.measured:
            self.calibration = Calibration(task, teacher, examples.measured, examples.fitted)
        self.ranking: TokenRanking | None = None
        self.cuts: dict[str | None, Cut] = {}
        self.facts: dict[str, Any] = {}

    def run(self) -> Pruned:
        request = self.request
        vocabulary = request.vocabulary
        if request.size is not None:
            vocabulary = self._plan(parameters_for(request.size, count_parameters(self.teacher)))
        else:
            self.ranking = self._ranking() if vocabulary else None
            self._take_as_given()
        if request.refit:
            self._prune_with_refit()
            self.facts["refit"] = True
        elif request.sizes:
            self._prune_without_refit()
        if calibration := self.calibration:
            predictions = (calibration.predictor(self.student, batch) for batch in calibration.batches)
            self.facts[calibration.predictor.metric] = calibration.predictor.damage(
                calibration.reference(), predictions
            )
        tokens = None
        if self.ranking and vocabulary and vocabulary < len(self.ranking.order):
            tokens = self.ranking.kept(vocabulary)
            self.student = keep_tokens(self.student, [token for token in tokens if token < self.ranking.rows])
            self.facts |= {"vocabulary": vocabulary, "split_share": self.ranking.split_share(vocabulary)}
        predictor, batch = (calibration.predictor, calibration.batches[0]) if calibration else (None, None)
        return Pruned(self.student, self._summary(), tokens, predictor, batch)

    def _summary(self) -> dict[str, Any]:
        """What stayed: of the main stack, or of the one that the flags were for, and under its name of the other."""
        found: dict[str, Any] = {}
        for part, cut in sorted(self.cuts.items(), key=lambda entry: entry[0] != self.request.part):
            sizes = Stack(self.teacher, part).shape.sizes | cut.sizes
            own = {"layers": cut.layers, "ffn_width": sizes.get("ffn_width")}
            own |= {axis: sizes[axis] for axis in ("heads", "experts") if axis in cut.sizes}
            found |= own if part == self.request.part else {part or "language": own}
        found |= {"window": self.request.window} if self.request.window else {}
        sizes = {"parameters": count_parameters(self.student), "teacher_parameters": count_parameters(self.teacher)}
        return found | sizes | self.facts

    def _ranking(self) -> TokenRanking | None:
        wanted, tokenizer = self.request.vocabulary, getattr(self.task, "tokenizer", None)
        if reason := Vocabulary.refusal(tokenizer):
            if wanted:
                raise InputError(f"--vocabulary cannot be used with this model: {reason}. Remove it.")
            if tokenizer is not None:
                log.info("Left whole: the vocabulary, as %s.", reason)
            return None
        ranking = TokenRanking(tokenizer, self.teacher)
        fewest, most = len(ranking.required), len(ranking.order)
        if wanted and not fewest <= wanted <= most:
            raise InputError(
                f"--vocabulary is {wanted:,}. The model has {most:,} tokens, of which {fewest:,} are needed to encode "
                f"any text. Choose from {fewest} to {most}."
            )
        predictions = self.calibration.reference() if self.calibration and self.task.head == "language" else []
        ranking.rank(self.examples.counted, predictions)
        return ranking

    def _plan(self, parameters: int) -> int | None:
        """Fills in the cuts, and returns the size of the vocabulary."""
        assert self.calibration
        whole, needed = count_parameters(self.teacher), count_parameters(self.student) - parameters
        if parameters > whole:
            raise InputError(f"--size is {parameters:,} parameters, and the model has {whole:,}. Ask for fewer.")
        if needed <= 0:
            self.ranking = self._ranking() if self.request.vocabulary else None
            self._take_as_given()
            return self.request.vocabulary
        self.ranking = self._ranking()
        planner = Planner(self.calibration, self.request, self.ranking, count_parameters(self.student))
        chosen = planner.plan(needed).options
        for part, axes in planner.axes.items():
            whole_sizes = Stack(self.teacher, part).shape.sizes
            layers = [n for n in range(whole_sizes["layers"]) if n not in chosen[part, "layers"].dropped]
            sizes = {axis: chosen[part, axis].size for axis in axes if axis != "layers"}
            self.cuts[part] = Cut(layers, {axis: size for axis, size in sizes.items() if size < whole_sizes[axis]})
        self.facts |= {"left_whole": planner.left_whole} if planner.left_whole else {}
        planner.announce(chosen)
        return chosen[VOCABULARY].size if VOCABULARY in chosen else None

    def _take_as_given(self) -> None:
        stack, sizes = Stack(self.teacher, self.request.part), dict(self.request.sizes)
        depth = sizes.pop("layers", stack.shape.depth)
        sizes = {axis: size for axis, size in sizes.items() if size < stack.shape.sizes[axis]}
        for axis in sizes.keys() - {"experts"}:
            stack.projections(axis, sizes[axis])  # a refusal comes before the long part
        layers = list(range(depth))
        if depth < stack.shape.depth:
            layers = choose_layers(stack, self.calibration.trial(stack.part) if self.calibration else None, depth)
        self.cuts[stack.part] = Cut(layers, sizes)

    def _prune_without_refit(self) -> None:
        """The weights that stay are the teacher's, bit for bit."""
        part = self.request.part
        stack, cut, calibration = Stack(self.teacher, part), self.cuts[part], self.calibration
        trial = calibration.trial(part) if calibration else None
        self.student = keep_layers(stack, cut.layers)
        if width := cut.sizes.get("ffn_width"):
            chosen = choose_neurons(stack, trial, width)
            neurons = {cut.layers.index(layer): kept for layer, kept in chosen.values() if layer in cut.layers}
            self.student = keep_neurons(Stack(self.student, part), width, neurons)
            if trial:
                trial.forget()
                with ExitStack() as held:
                    for projection, (_, kept) in chosen.items():
                        held.enter_context(projection.register_forward_pre_hook(partial(silenced, kept)))
                    expected = next(trial.without(trial.dropped))
                trial.predictor.require_same(expected, lambda: next(trial.of(self.student)))

    def _prune_with_refit(self) -> None:
        """Once something is pruned, all that follows it is refitted too."""
        assert self.calibration
        self.calibration.end_trials()
        is_damaged = count_parameters(self.student) < count_parameters(self.teacher)
        for part in parts_of(self.teacher.config):
            if part not in self.cuts and not is_damaged:
                continue
            depth = len(Stack(self.teacher, part).layers)
            cut = self.cuts.get(part, Cut(list(range(depth))))
            if is_damaged or cut.sizes or len(cut.layers) < depth:
                self._refit_part(part, cut)
                is_damaged = True
        if is_damaged and self.task.head == "language":
            self.facts["logit_scale"] = rescale(self.student, self.calibration)

    def _refit_part(self, part: str | None, cut: Cut) -> None:
        calibration, sizes = self.calibration, dict(cut.sizes)
        assert calibration
        if experts := sizes.pop("experts", None):
            found = calibration.surveys.get(part) or survey(calibration.stream(part, SURVEY_TOKENS), [], {})
            stack = Stack(self.student, part)
            self.student = keep_experts(stack, experts, found.experts(stack, experts))
        self.student = keep_layers(Stack(self.student, part), cut.layers)
        weights = calibration.neuron_weights(part, sizes.get("ffn_width"))
        teachers = calibration.stream(part, self.request.tokens)
        if not teachers.inputs:
            raise InputError("The vision encoder is refitted on images, and --data has none. Name rows with images.")
        students = calibration.student_stream(self.student, teachers)
        with progress(f"Refitting {teachers.stack.shape.describe()}", len(cut.layers)) as advance:
            done = count(1)
            every_writer = bool(self.request.window)  # attention sees other positions then
            kept = refit(teachers, students, cut.layers, sizes, weights, every_writer, lambda: advance(next(done), ""))

        del teachers, students

        def predict() -> Tensor:
            return calibration.predictor(self.student, calibration.batches[0])

        expected = predict()
        for axis, keep in (("ffn_width", keep_neurons), ("heads", keep_heads)):
            if axis in sizes:
                self.student = keep(Stack(self.student, part), sizes[axis], kept[axis])
        calibration.predictor.require_same(expected, predict)
