"""A local language model's replies for `label`."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from stillhouse.data.records import Record, UnusableRow
from stillhouse.models.spelling import spellings
from stillhouse.tasks.labeller import RETRY_TEMPERATURE, Fields, Label, Labeller, Question
from stillhouse.tasks.text.constraints import Grammar, choice_log_probabilities
from stillhouse.tasks.text.encoding import PLAIN_TEMPLATE
from stillhouse.tasks.text.formats import Chat
from stillhouse.tasks.text.generation import ROWS, SLOTS, Choose, Reply, greedy, positions, sampler, slots_fit, stream
from stillhouse.tasks.text.logprobs import stored_logprobs
from stillhouse.tasks.text.questions import chat_row, for_teacher, text_question
from stillhouse.tasks.text.task import Text


class TextLabeller(Labeller):
    name = "text"
    batch_size = ROWS
    takes = (
        *("--prompt", "teacher.prompt", "--examples", "--choices"),
        *("--schema", "--logprobs", "--retries", "--new-inputs"),
    )
    task: Text
    _grammar: Grammar | None = None

    def batch_size_for(self, model: Any) -> int:
        return SLOTS if slots_fit(model) else self.batch_size

    def fields_of(self, line: str) -> Fields:
        return {"prompt": line}

    def questions(self, record: Record) -> list[Question]:
        return [text_question(record, self.recipe.data, self.options)]

    def answer(self, model: Any, questions: Sequence[Question], batch_size: int) -> list[list[Label]]:
        found = {n: labels for some in self.answer_all(model, questions, batch_size) for n, labels in some.items()}
        return [found[number] for number in range(len(questions))]

    def answer_all(
        self, model: Any, questions: Sequence[Question], batch_size: int
    ) -> Iterator[dict[int, list[Label]]]:
        """When a reply ends, a waiting prompt takes its place in the batch."""
        unusable, prompts, encoder = {}, {}, self.task.encoder
        for number, question in enumerate(questions):
            try:
                prompts[number] = self._tokens(question.asked)
            except UnusableRow as reason:
                unusable[number] = [Label(problem=str(reason))]
        self.notices |= encoder.template.notices | (set() if encoder.has_template else {PLAIN_TEMPLATE})
        if unusable:
            yield unusable
        if self.options.choices:
            for number, prompt in prompts.items():
                yield {number: [self._choose(model, prompt, questions[number].seed)]}
            return
        options, stops, numbers = self.options, self.task.stops(model, True), list(prompts)
        choose = chooser([questions[number].seed for number in numbers])
        if options.schema:
            width = model.config.get_text_config().vocab_size
            self._grammar = self._grammar or Grammar(options.schema, self.task.tokenizer, width, stops)
            choose = self._grammar.holding(choose)
        most = options.max_new_tokens
        for replies in stream(model, list(prompts.values()), stops, most, batch_size, choose, options.logprobs):
            yield {numbers[place]: [self._label(reply, stops)] for place, reply in replies.items()}

    def row(self, question: Question, label: Label) -> Fields:
        return chat_row(question, label, self.options)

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
