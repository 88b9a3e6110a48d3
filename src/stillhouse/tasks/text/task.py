"""The text task: any causal language model of transformers."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from stillhouse.batch import Batch
from stillhouse.config.schema import Recipe
from stillhouse.data.columns import CHAT
from stillhouse.data.example import Example
from stillhouse.data.splits import Splits
from stillhouse.errors import InputError
from stillhouse.models.loading import ModelSource
from stillhouse.models.lora import stacked_experts
from stillhouse.models.vocabulary import Match, identity_match, related
from stillhouse.tasks.base import TaskWithEncoder, same_but_for_rounding, sees_images, vocabulary_size
from stillhouse.tasks.text.alignment import Aligner, add_teacher, as_teachers
from stillhouse.tasks.text.attention import GPU_MASK, NAME, attend_by_document, sees_whole
from stillhouse.tasks.text.encoding import PLAIN_TEMPLATE, TextEncoder
from stillhouse.tasks.text.formats import Message
from stillhouse.tasks.text.generation import generate, greedy, positions, sampler, stop_tokens
from stillhouse.tasks.text.grading import Answer
from stillhouse.tasks.text.mixers import mix_by_document
from stillhouse.tasks.text.packing import packed, padded
from stillhouse.tasks.text.predicting import Decoding, predict_replies
from stillhouse.tasks.text.rejoining import Rejoiner, rejoiner_for
from stillhouse.tasks.text.repeats import add_repeats, with_repeats
from stillhouse.tasks.text.scoring import SCORES, reply_start, score_replies, whole_replies
from stillhouse.tasks.text.structured import JsonSchema

log = logging.getLogger(__name__)

# Before a vision-language model's chat template, which may take a message only as a list of parts.
AS_PARTS = (
    "{%- set wrapped = namespace(messages=[]) -%}{%- for one in messages -%}"
    "{%- set parts = [{'type': 'text', 'text': one.content}] if one.content is string else one.content -%}"
    "{%- set wrapped.messages = wrapped.messages + [dict(one, content=parts)] -%}"
    "{%- endfor -%}{%- set messages = wrapped.messages -%}"
)


def _tokenizer(source: ModelSource) -> Any:
    tokenizer = source.processor(AutoTokenizer)
    if not Text.accepts(source.config) and isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = AS_PARTS + tokenizer.chat_template
    return tokenizer


class Text(TaskWithEncoder):
    name = "text"
    auto_class = AutoModelForCausalLM
    peft_task = "CAUSAL_LM"
    own_keys = ("text.*", "data.mode", "loss.on_policy*", "loss.unlikelihood", "teacher.prompt")
    kept_keys = ("data.tasks.*.prompt", "data.task")
    pruned_defaults: ClassVar[dict[str, Any]] = {
        "optim.lr": 1e-4,
        "optim.warmup": 0.1,
        "loss.ce": 0.2,
        "loss.on_policy": 0.5,
        "loss.on_policy_tokens": 96,
        "loss.unlikelihood": 2.0,
    }
    packs = True
    schedules_generation = True
    tested = ("packs", "shares")
    not_cacheable = None
    fields = (*CHAT, "input_ids", "logprobs", "task", "difficulty")

    def __init__(self, recipe: Recipe, student: ModelSource, teacher: ModelSource | None) -> None:
        super().__init__(recipe, student, teacher)
        self.tokenizer = _tokenizer(student)
        self.teacher_tokenizer = teacher and _tokenizer(teacher)
        max_length = self.limit_length(2048)
        self.encoder = TextEncoder(self.tokenizer, self.recipe.data, max_length)
        self.tally, self.reads, self.check_columns = self.encoder.tally, self.encoder.reads, self.encoder.check_columns
        if recipe.data.task and recipe.data.task not in recipe.data.tasks:
            raise InputError(f"data.task: there is no task '{recipe.data.task}'. Add it to data.tasks, or remove it.")
        if recipe.text.json_schema:  # a broken one is refused before anything is generated
            JsonSchema(recipe.text.json_schema, "text.json_schema")
        self.aligner: Aligner | None = None
        self._is_foreign = teacher is not None and not related(self.tokenizer, self.teacher_tokenizer)
        prompt = recipe.teacher and recipe.teacher.prompt
        if teacher and (self._is_foreign or prompt):
            self._align(teacher, prompt or None)
        # Whether a prompt's opening is computed once for a whole pack.
        self.shares = not self.aligner
        self._has_chats = False
        self.prompts_as_chat = self.encoder.has_template and recipe.data.mode != "pretrain"

    def _align(self, teacher: ModelSource, prompt: str | None) -> None:
        loss = self.recipe.loss
        if loss.hidden:
            differ = "tokenizers" if self._is_foreign else "models' prompts"
            raise InputError(f"loss.hidden: the two {differ} differ, so their positions do. Remove the key.")
        theirs = TextEncoder(self.teacher_tokenizer, self.recipe.data, positions(teacher.config))
        self.aligner = self.encoder.aligner = Aligner(self.encoder, theirs, prompt)
        if not self._is_foreign:
            return
        log.info("The teacher has another tokenizer, so the models are compared where their tokens begin together.")
        if not loss.ce:
            log.warning("With loss.ce=0, nothing trains the tokens that begin inside one of the teacher's.")

    def match(self, teacher: ModelSource) -> Match:
        if not (self.aligner and self._is_foreign):
            return super().match(teacher)
        return self.aligner.match([one.config.get_text_config().vocab_size for one in (self.student, teacher)])

    def as_teachers(self, example: Example, match: Match) -> Example:
        if self.rejoiner:
            return self.rejoiner.rejoin(example)[0]
        return as_teachers(example) if self.aligner else super().as_teachers(example, match)

    @cached_property
    def rejoiner(self) -> Rejoiner | None:
        return None if self.aligner else rejoiner_for(self.teacher_tokenizer, self.teacher_match, self.recipe.loss)

    @property
    def scores(self) -> dict[str, int]:  # type: ignore[override]
        return SCORES if self.recipe.text.generate else {}

    @classmethod
    def accepts(cls, config: Any) -> bool:
        # BERT, BART and Whisper have causal classes too, but their checkpoints are not causal models.
        encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
        remote = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
        causal = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        other = getattr(config, "is_encoder_decoder", False) or hasattr(config, "vision_config")
        return remote or (causal and not encoder and not other)

    @classmethod
    def takes_teacher(cls, teacher: ModelSource) -> bool:
        return cls.accepts(teacher.config) or sees_images(teacher.config)

    def model_class(self, source: ModelSource) -> Any:
        return self.auto_class if self.accepts(source.config) else AutoModelForImageTextToText

    def load(self, source: ModelSource, dtype: Any) -> Any:
        model = super().load(source, dtype)
        if not self.accepts(source.config):  # a vision-language teacher: `check` finds out whether it takes packs
            self.shares = False
            return model
        if source.attention is None:
            attend_by_document(model)
        if mix_by_document(model):
            self.shares = False
        if model.config._attn_implementation != NAME or getattr(model.config, "attn_temperature_tuning", False):
            self.most_tokens = GPU_MASK  # a pack's cost grows with its square
        # Llama 4 scales its queries by their place in the row, not in the document, from `floor_scale` on.
        if getattr(model.config, "attn_temperature_tuning", False):
            self.packs &= (self.recipe.train.micro_batch_tokens or 0) < model.config.floor_scale
        self.shares &= model.config._attn_implementation == NAME and sees_whole(model.config, self.encoder.max_length)
        if source is self.student:  # a router's loop over experts has another shape in every micro-batch
            self.compiles = model.config._attn_implementation == NAME and not stacked_experts(model)
        if source is self.student and self.encoder.has_template:  # so that plain `generate` stops where replies end
            model.generation_config.eos_token_id = self.stops(model, chat=True)
        return model

    def fingerprint(self) -> Any:
        return [self.name, self.encoder.fingerprint(), bool(self.recipe.data.curriculum)]

    def review(self, splits: Splits) -> None:
        def has_chats() -> bool:
            noted = np.flatnonzero(splits.train.column("details"))
            return any("chat" in splits.train[int(number)].details for number in noted)

        self._has_chats = splits.train.remember("has chats", has_chats)

    def collate(self, examples: Sequence[Example], epoch: int | None) -> Batch:
        share = self.shares and not (self.recipe.loss.hidden or self.recipe.loss.balance)  # those need every position
        collate = partial(packed, share=share) if self.packs else partial(padded, pad=self.tokenizer.eos_token_id)
        batch = collate(examples)
        if self.rejoiner:
            self.rejoiner.add_teacher(batch, examples, collate)
        if self.aligner:
            theirs = list(map(as_teachers, examples))
            add_teacher(batch, packed(theirs) if self.packs else padded(theirs, 0), examples)
        if self.recipe.loss.unlikelihood:
            add_repeats(batch, examples)
        return batch

    def check(self, read: Callable[[Batch], Tensor], example: Example) -> None:
        """Some models (BLOOM, Mamba) let a packed document see the one before it. Those are padded."""
        tokens = np.resize(example.tokens, min(6, self.encoder.max_length))
        short = replace(example, tokens=tokens, supervised=np.arange(len(tokens)) > 0)
        other = replace(short, tokens=np.full_like(tokens, tokens[tokens != tokens[0]][:1].sum()))
        rows = len(tokens) - 1
        ends_otherwise = replace(short, tokens=np.r_[tokens[:-2], [int(tokens[-2] == 0)] * 2].astype(tokens.dtype))
        alone, unlike_rows, late = read(padded([short, other, ends_otherwise], 0)).split(rows)
        if rows > 1 and not same_but_for_rounding(
            late[:-1], alone[:-1], unlike_rows[:-1], self.recipe.engine.precision
        ):
            raise InputError(
                "A position of this model sees the tokens after it, so it would be trained to copy its targets. Choose "
                "a causal model or, if its configuration has such a switch, set model.config.is_decoder=true."
            )
        after_same, after_other = read(packed([short, short]))[rows:], read(packed([other, short]))[rows:]
        leak, scale = (after_same - after_other).abs().max(), alone.abs().max()
        # Equal shapes round alike, so a leak shows finely. Against the padded batch only a gross difference does.
        if leak > 1e-4 * scale or (after_other - alone).abs().max() > 0.1 * scale:
            self.packs = False
        if self.packs and self.shares and rows > 1:  # layers other than attention would miss the shared tokens
            last = np.arange(len(tokens)) >= rows
            asked = replace(short, supervised=last)
            unlike = replace(other, tokens=np.r_[other.tokens[:-2], tokens[-2:]], supervised=last)
            batches = packed([asked, asked], share=True), packed([asked, asked]), packed([asked, unlike])
            ours, plain, control = (read(batch)[1] for batch in batches)
            self.shares &= same_but_for_rounding(ours, plain, control, self.recipe.engine.precision)

    def generate(self, model: Any, examples: Sequence[Example]) -> list[Any]:
        """For each example, its last reply and the earlier ones that call a tool, written anew from their prompts."""
        stops = self.stops(model, any(example.details.get("chat") for example in examples))
        wanted: list[tuple[int, list[int], Message]] = []
        for number, example in enumerate(examples):
            for place in whole_replies(example, stops, self.encoder.max_length):
                reference = self._message([token for token in example.tokens[place].tolist() if token not in stops])
                if place.stop == len(example.tokens) or "tool_calls" in reference:
                    wanted.append((number, example.tokens[: place.start].tolist(), reference))
        prompts = [prompt for _, prompt, _ in wanted]
        replies = generate(model, prompts, stops, self.recipe.text.max_new_tokens, self.recipe.train.micro_batch_size)
        answers: list[list[Answer]] = [[] for _ in examples]
        for (number, prompt, reference), reply in zip(wanted, replies, strict=True):
            said = self._message(reply.content, reply.ended)
            answer = Answer(reference["content"], said["content"], reply.ended)
            answer.reference_calls, answer.calls = reference.get("tool_calls", []), said.get("tool_calls", [])
            answer.prompt = self.tokenizer.decode(prompt, skip_special_tokens=True).strip()
            answers[number].append(answer)
        return answers

    def _message(self, tokens: list[int], ended: bool = True) -> Message:
        return self.encoder.template.split_reply(self.tokenizer.decode(tokens), ended)

    def sample(self, model: Any, examples: Sequence[Example], seeds: Sequence[Any]) -> list[Example]:
        """A chat's last reply is drawn anew, up to its first end token. A document goes on from its middle."""
        stops, limit = self.stops(model, self._has_chats), self.encoder.max_length
        starts = list(map(reply_start, examples))
        starts = [max(1, len(one.tokens) // 2) if at == 1 else at for at, one in zip(starts, examples, strict=True)]
        prompts = [one.tokens[:start].tolist() for one, start in zip(examples, starts, strict=True)]
        seeks_loops = bool(self.recipe.loss.unlikelihood)  # which show in greedy replies
        draw, unknown = greedy if seeks_loops else sampler(seeds), self._unknown.to(model.device)

        def choose(logits: Tensor, numbers: list[int]) -> Tensor:
            return draw(logits.masked_fill(unknown, -torch.inf), numbers)

        replies = generate(model, prompts, stops, self.recipe.loss.on_policy_tokens, choose=choose)
        sampled = []
        for example, prompt, reply in zip(examples, prompts, replies, strict=True):
            tokens = np.array(prompt + reply.tokens, np.int32)[:limit]
            supervised, details = np.arange(len(tokens)) >= len(prompt), example.details | {"sampled": 1}
            sampled.append(replace(example, tokens=tokens, supervised=supervised, details=details, size=len(tokens)))
        if seeks_loops:
            sampled = list(map(with_repeats, sampled, examples))
        return list(map(self.aligner.sample, sampled)) if self.aligner else sampled

    @cached_property
    def _unknown(self) -> Tensor:
        """[vocab] the student's head columns that are padding, or tokens that the teacher could not read."""
        match = self.teacher_match or identity_match(len(self.tokenizer))
        return torch.ones(vocabulary_size(self.student), dtype=torch.bool).index_fill_(0, match.student, False)

    def score(self, examples: Sequence[Example], answers: Sequence[Any]) -> dict[str, Any]:
        tasks = [example.task for example, own in zip(examples, answers, strict=True) for _ in own]
        return score_replies(tasks, [answer for own in answers for answer in own], self.recipe.text)

    def target_bytes(self, examples: Iterable[Example]) -> int:
        texts = (self.tokenizer.backend_tokenizer.decode(one.tokens[one.supervised].tolist()) for one in examples)
        return sum(len(text.encode()) for text in texts)

    def predict(self, model: Any, inputs: Sequence[str], max_new_tokens: int) -> Iterator[tuple[str, str]]:
        return predict_replies(self, model, inputs, max_new_tokens, Decoding())

    def save(self, folder: Path, notices: set[str]) -> None:
        super().save(folder, notices)
        if self.student.random and not self._has_chats:  # it has never seen the template of the tokenizer it borrowed
            (folder / "chat_template.jinja").unlink(missing_ok=True)
        elif PLAIN_TEMPLATE in notices:
            (folder / "chat_template.jinja").write_text(self.encoder.template.template, encoding="utf-8")

    def stops(self, model: Any, chat: bool) -> list[int]:
        return stop_tokens(model, self.tokenizer, self.encoder.template.end_token if chat else None)
