"""A local language model's replies for `label`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from stillhouse.data.records import Record, UnusableRow
from stillhouse.models.spelling import spellings
from stillhouse.tasks.labeller import RETRY_TEMPERATURE, Fields, Label, Labeller, Question
from stillhouse.tasks.text.constraints import Grammar, choice_log_probabilities
from stillhouse.tasks.text.encoding import PLAIN_TEMPLATE
from stillhouse.tasks.text.formats import Chat
from stillhouse.tasks.text.generation import Choose, Reply, generate, greedy, positions, sampler
from stillhouse.tasks.text.logprobs import stored_logprobs
from stillhouse.tasks.text.questions import chat_row, for_teacher, text_question
from stillhouse.tasks.text.task import Text


class TextLabeller(Labeller):
    name = "text"
    batch_size = 32
    takes = (
        *("--prompt", "teacher.prompt", "--examples", "--choices"),
        *("--schema", "--logprobs", "--retries", "--new-inputs"),
    )
    task: Text
    _grammar: Grammar | None = None

    def fields_of(self, line: str) -> Fields:
        return {"prompt": line}

    def questions(self, record: Record) -> list[Question]:
        return [text_question(record, self.recipe.data, self.options)]

    def answer(self, model: Any, questions: Sequence[Question], batch_size: int) -> list[list[Label]]:
        labels, prompts = {}, {}
        for number, question in enumerate(questions):
            try:
                prompts[number] = self._tokens(question.asked)
            except UnusableRow as reason:
                labels[number] = Label(problem=str(reason))
        if self.options.choices:
            labels |= {n: self._choose(model, prompt, questions[n].seed) for n, prompt in prompts.items()}
        else:
            seeds = [questions[number].seed for number in prompts]
            labels |= zip(prompts, self._write(model, list(prompts.values()), seeds, batch_size), strict=True)
        encoder = self.task.encoder
        self.notices |= encoder.template.notices | (set() if encoder.has_template else {PLAIN_TEMPLATE})
        return [[labels[number]] for number in range(len(questions))]

    def row(self, question: Question, label: Label) -> Fields:
        return chat_row(question, label, self.options)

    def _write(self, model: Any, prompts: list[list[int]], seeds: list[int | None], batch_size: int) -> list[Label]:
        options, stops = self.options, self.task.stops(model, True)
        choose = chooser(seeds)
        if options.schema:
            width = model.config.get_text_config().vocab_size
            self._grammar = self._grammar or Grammar(options.schema, self.task.tokenizer, width, stops)
            choose = self._grammar.holding(choose)
        replies = generate(model, prompts, stops, options.max_new_tokens, batch_size, choose, options.logprobs)
        return [self._label(reply, stops) for reply in replies]

    def _label(self, reply: Reply, stops: Sequence[int]) -> Label:
        message = self.task.encoder.template.split_reply(self.task.tokenizer.decode(reply.content), reply.ended)
        extras = {name: message[name] for name in ("reasoning_content", "tool_calls") if message.get(name)}
        if self.options.logprobs:
            # Any other special token would pass for the end of the turn.
            spelt = self._spellings
            top = [[(spelt.get(n, b""), p) for n, p in row if spelt.get(n) or n == stops[0]] for row in reply.top]
            extras["logprobs"] = stored_logprobs(zip((spelt.get(n, b"") for n in reply.tokens), top, strict=True))
        return Label(message["content"].strip(), reply.confidence, reply.ended, extras)

    @cached_property
    def _spellings(self) -> dict[int, bytes]:
        return spellings(self.task.tokenizer, "model")

    def _choose(self, model: Any, prompt: list[int], seed: int | None) -> Label:
        """Each choice is scored as the whole reply, so that one which begins another is not favoured."""
        choices, end = self.options.choices, self.task.stops(model, True)[0]
        replies = [[*ids, end] for ids in self.task.tokenizer(choices, add_special_tokens=False)["input_ids"]]
        if len(prompt) + max(map(len, replies)) > positions(model.config):
            return Label(problem=f"its prompt has {len(prompt)} tokens, which leaves the model no room for a choice")
        scores = choice_log_probabilities(model, prompt, replies)
        chosen = int(chooser([seed])(scores[None], [0]))
        probabilities = dict(zip(choices, scores.softmax(0).tolist(), strict=True))
        return Label(choices[chosen], probabilities[choices[chosen]], True, {"probabilities": probabilities})

    def _tokens(self, asked: Fields) -> list[int]:
        encoder = self.task.encoder
        messages, arguments = for_teacher(asked, encoder.data, self.options), asked.get("chat_template_kwargs", {})
        tokens = encoder.template.prompt_tokens(Chat(messages, asked.get("tools"), arguments))
        if len(tokens) >= (limit := encoder.max_length):
            raise UnusableRow(f"its prompt has {len(tokens)} tokens, which leaves no room in data.max_length={limit}")
        return tokens


def chooser(seeds: Sequence[int | None]) -> Choose:
    """The questions of one call all have a seed, or none has."""
    return greedy if None in seeds else sampler(seeds, RETRY_TEMPERATURE)
