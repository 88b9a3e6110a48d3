"""Decides what `--size` prunes: lists the sizes that each axis can take, and measures the damage of each."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stillhouse.errors import InputError
from stillhouse.pruning.allocation import Allocation, Axis, Option, allocate, combinations, damage_curve
from stillhouse.pruning.calibration import Calibration
from stillhouse.pruning.importance import drop_order
from stillhouse.pruning.request import Request
from stillhouse.pruning.stack import Stack, Unprunable, count_parameters, parts_of, skeleton
from stillhouse.pruning.surgery import keep_experts, keep_heads, keep_neurons, keep_tokens, token_settings
from stillhouse.pruning.survey import Survey, survey
from stillhouse.pruning.tokens import TokenRanking
from stillhouse.pruning.trial import Trial

log = logging.getLogger(__name__)

VOCABULARY = (None, "vocabulary")
MOST_SIZES = 48  # of one axis
DEEPEST = 0.75  # the largest share of an axis that a trial cut takes
SURVEY_TOKENS = 8192
# The share of a trial cut's damage that the refit leaves: it has more examples, and each layer repairs the earlier
# ones. Measured on SmolLM2-135M-Instruct. Nothing repairs a smaller vocabulary, which would else be cut too far.
UNREPAIRED = 0.8
LAYER_EXAMPLES = 4  # every layer is tried, so on few examples
NAMES = {"layers": "layers", "ffn_width": "feed-forward width", "heads": "attention heads", "experts": "experts"}


@dataclass
class Planner:
    calibration: Calibration
    request: Request
    ranking: TokenRanking | None  # None where the vocabulary cannot be cut
    parameters: int  # of the student before the plan

    def __post_init__(self) -> None:
        self.teacher: Any = self.calibration.teacher
        self.left_whole: list[str] = []
        self.axes: dict[str | None, dict[str, list[Option]]] = {}
        for part in parts_of(self.teacher.config):
            try:
                self.axes[part] = self._axes(Stack(self.teacher, part))
            except Unprunable as error:
                self.leave_whole(f"{part or 'model'}'s layers", error.reason)
        self.vocabulary = self._vocabularies()

    def plan(self, needed: int) -> Allocation:
        """The way to save that many parameters with the least damage."""
        self._allocate(needed)  # an impossible size is refused before the long part
        if self.ranking and len(self.vocabulary) > 1:
            cost = self.calibration.damage_per_split(self.ranking)
            log.debug("Damage per split token: %.2f", cost)
            for option in self.vocabulary:
                option.damage = cost * self.ranking.split_share(option.size)
        for part in self.axes:
            self._measure_widths(part, needed)
        unmeasured = {part: axes.pop("layers") for part, axes in self.axes.items()}
        for part, options in unmeasured.items():
            self._measure_layers(part, options, needed)
        return self._allocate(needed)

    def announce(self, chosen: dict[Axis, Option]) -> None:
        for (part, axis), option in chosen.items():
            if option.saved.any():
                name = axis if axis == VOCABULARY[1] else _name(Stack(self.teacher, part), axis)
                saving = f"{option.saved.sum():,} parameters"
                log.info("Pruning the %s to %d: %s, for a damage of %.3f", name, option.size, saving, option.damage)

    def leave_whole(self, what: str, reason: str) -> None:
        self.left_whole.append(what)
        log.info("Left whole: the %s, as %s.", what, reason)

    def _best(self, needed: int) -> Allocation:
        vocabularies = combinations(VOCABULARY[0], {VOCABULARY[1]: self.vocabulary}) if self.vocabulary else None
        ways = [combinations(part, axes) for part, axes in self.axes.items()]
        return allocate([*ways, *filter(None, [vocabularies])], needed)

    def _allocate(self, needed: int) -> Allocation:
        best, whole = self._best(needed), count_parameters(self.teacher)
        if best.saved < needed:
            smallest = self.parameters - best.saved
            raise InputError(
                f"--size cannot be reached: the smallest model that can be pruned from this one has {smallest:,} "
                f"parameters, {smallest / whole:.1%} of its {whole:,}. Ask for at least --size {smallest}."
            )
        return best

    def _axes(self, stack: Stack) -> dict[str, list[Option]]:
        """Each axis's options, the whole size first. Until they are measured, the largest layers go first."""
        fixed, whole = self.request.fixed(stack.part), _per_layer(stack.layers)
        if not fixed and whole.sum() > count_parameters(stack.layers):
            raise Unprunable(self.teacher.config, "they share weights")
        order = [layer for layer in np.argsort(-whole, kind="stable").tolist() if layer]
        layers = [_dropping(order[:count], whole) for count in range(len(whole))]
        axes = {"layers": [one for one in layers if fixed.get("layers", one.size) == one.size]}
        for axis in ("ffn_width", "heads", "experts"):
            if stack.shape.sizes.get(axis, 1) == 1:
                continue
            sizes = [fixed[axis]] if axis in fixed else _sizes(stack, axis)
            options, refusal = list[Option](), None
            for size in sizes:
                try:
                    if size < stack.shape.sizes[axis] and axis != "experts" and len(options) < 2:
                        stack.projections(axis, size)
                    smaller = skeleton(self.teacher, stack.shape.resized(axis, size)).get_submodule(stack.name)
                    options.append(Option(size, whole - _per_layer(smaller)))
                except Unprunable as error:
                    if axis in fixed:
                        raise
                    refusal = error.reason
            if axis in fixed or any(option.saved.any() for option in options):
                axes[axis] = options
            elif refusal:
                self.leave_whole(_name(stack, axis), refusal)
        return axes

    def _vocabularies(self) -> list[Option]:
        if not (ranking := self.ranking):
            return []
        fewest, most = len(ranking.required), len(ranking.order)
        step = 128 * -(-most // (128 * 256)) if most > 4096 else 1
        sizes = [most, *(size for size in range(0, most, step) if size >= fewest)]
        if self.request.vocabulary:
            sizes = [self.request.vocabulary]
        try:
            spare = max(set(range(ranking.rows)) - token_settings(self.teacher))
            others = [token for token in range(ranking.rows) if token != spare]
            without_one = keep_tokens(skeleton(self.teacher, self.teacher.config), others)
        except Unprunable as error:
            if self.request.vocabulary:
                raise
            self.leave_whole("vocabulary", error.reason)
            return []
        per_token = count_parameters(self.teacher) - count_parameters(without_one)
        outside = sum(token >= ranking.rows for token in ranking.order)  # added tokens that the model has no row for
        saved = [0 if size == most else per_token * (ranking.rows - size + outside) for size in sizes]
        return [Option(size, np.array([count])) for size, count in zip(sizes, saved, strict=True)]

    def _measure_widths(self, part: str | None, needed: int) -> None:
        """Two trial cuts of each axis, one about as deep as could be needed and one half as deep, give its curve."""
        trial, axes = self.calibration.trial(part), self.axes[part]
        tried: dict[str, list[Option]] = {}
        for axis, options in axes.items():
            if axis != "layers" and len(options) > 1:
                cuts = [option for option in options if option.saved.any()]
                deepest = min(needed, DEEPEST * cuts[-1].saved.sum())
                nearest = [_nearest(cuts, saving) for saving in (deepest / 2, deepest)]
                tried[axis] = list({option.size: option for option in nearest}.values())
        if not tried:
            return
        sizes = [(axis, option.size) for axis, options in tried.items() for option in options if axis != "experts"]
        weights = self.calibration.neuron_weights(part, dict(sizes).get("ffn_width"))
        found = self.calibration.surveys[part] = survey(self.calibration.stream(part, SURVEY_TOKENS), sizes, weights)
        for axis, options in reversed(tried.items()):  # the largest copy comes last, when the others are gone
            try:
                damages = [_damage(trial, found, axis, one.size, checks=one is options[-1]) for one in options]
            except Unprunable as error:
                del axes[axis]
                self.leave_whole(_name(trial.stack, axis), error.reason)
                continue
            measured = [replace(one, damage=UNREPAIRED * damage) for one, damage in zip(options, damages, strict=True)]
            curve = damage_curve(measured)
            for option in axes[axis]:
                option.damage = curve(option.saved.sum())
            log.debug("%s: %s", _name(trial.stack, axis), [(one.size, round(one.damage, 4)) for one in measured])

    def _measure_layers(self, part: str | None, options: list[Option], needed: int) -> None:
        """Layers go one at a time, until the best plan has had no use for the last two."""
        trial = self.calibration.trial(part).first(LAYER_EXAMPLES)
        whole, is_fixed = _per_layer(trial.stack.layers), len(options) == 1
        measured = self.axes[part]["layers"] = [_dropping([], whole)]
        order = drop_order(trial)
        while measured[-1].size > options[-1].size:
            best = self._best(needed)
            if not is_fixed and best.saved >= needed and best.options[part, "layers"].size >= measured[-1].size + 2:
                break
            if (step := next(order, None)) is None:
                reason = f"its layers act by their position, so at least {measured[-1].size} must stay"
                if is_fixed:
                    raise Unprunable(self.teacher.config, reason)
                self.leave_whole(f"rest of the {_name(trial.stack, 'layers')}", reason)
                break
            layer, damage = step
            measured.append(
                replace(_dropping([*measured[-1].dropped, layer], whole), damage=UNREPAIRED * max(damage, 0.0))
            )
        log.debug("Layers of %s: %s", trial.stack.shape.describe(), [(one.dropped, one.damage) for one in measured])
        if is_fixed:
            del measured[:-1]


def _damage(trial: Trial, found: Survey, axis: str, size: int, checks: bool) -> float:
    """With `checks`, also tests that the smaller configuration builds the model that is measured."""
    stack = trial.stack
    if axis == "experts":
        student = keep_experts(stack, size, found.experts(stack, size))
        with trial.predictor.must_run():  # this is the smaller model itself, so there is nothing to compare it with
            return trial.damage(trial.of(student))
    cut = found.cuts.pop((axis, size))
    model = cut.into_model(stack.model)
    predictions = list(trial.of(model))
    if checks:
        keep = keep_heads if axis == "heads" else keep_neurons
        student = keep(Stack(model, stack.part), size, cut.kept)
        trial.predictor.require_same(predictions[0], lambda: next(trial.of(student)))
    return trial.damage(iter(predictions))


def _sizes(stack: Stack, axis: str) -> list[int]:
    """Descending. Widths are multiples of 32, the block of GGUF's quantisations, where the model is wide enough."""
    whole, allowed = stack.shape.sizes[axis], stack.shape.allowed(axis)
    unit = 32 if axis == "ffn_width" and whole >= 256 else 1
    step = unit * -(-whole // (unit * MOST_SIZES)) if axis != "heads" else 1
    return [size for size in reversed(allowed) if size == whole or size % step == 0]


def _nearest(options: list[Option], saving: float) -> Option:
    return min(options, key=lambda option: abs(option.saved.sum() - saving))


def _dropping(layers: list[int], whole: np.ndarray) -> Option:
    saved = np.where(np.isin(np.arange(len(whole)), layers), whole, 0)
    return Option(len(whole) - len(layers), saved, dropped=tuple(layers))


def _per_layer(layers: Any) -> np.ndarray:
    return np.array([count_parameters(layer) for layer in layers])


def _name(stack: Stack, axis: str) -> str:
    return NAMES[axis] if stack.part is None else f"{NAMES[axis]} of {stack.shape.describe()}"
