"""A model behind `model.url` as the labeller: questions to requests, and completions to labels."""

import base64
import io
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from statistics import fmean
from typing import Any

from stillhouse.config.schema import Recipe
from stillhouse.data.records import UnusableRow
from stillhouse.errors import InputError
from stillhouse.labelling.journal import Journal
from stillhouse.served.choices import FIELD, TOP_TOKENS, choice_probabilities, choice_schema
from stillhouse.served.client import Client, Failure
from stillhouse.served.completion import Choice, Completion, ToolCall, Usage
from stillhouse.served.pool import Pool
from stillhouse.tasks.label_options import LabelOptions
from stillhouse.tasks.labeller import RETRY_TEMPERATURE, Fields, Label, Question
from stillhouse.tasks.text.logprobs import stored_logprobs
from stillhouse.tasks.text.questions import for_teacher
from stillhouse.tasks.text.structured import matching_choice, parse_json, unfenced
from stillhouse.tasks.vision.frames import load
from stillhouse.tasks.vision.labelling import ChatReader

PIXELS = 1024**2  # the default of `vision.max_pixels` for a server


class ServedModel:
    def __init__(self, recipe: Recipe, options: LabelOptions, confidence: bool = False, key: str = "model.url") -> None:
        """`confidence`: a filter needs the tokens' probabilities. `key` is where the user gave the address."""
        self.recipe, self.reader, self.confidence = recipe, ChatReader(recipe, options), confidence
        self.pool = Pool(Client(recipe.model.url or "", recipe.model.name, recipe.server, key))
        self.identity = {"served": recipe.model.name}
        self.failed: dict[str, str] = {}  # why, by key
        self.refused: set[str] = set()  # those of them in which the server found fault with the request itself

    @contextmanager
    def started(self, journal: Journal) -> Iterator[None]:
        for key in journal.places:
            if usage := journal.labels(key)[0].fields.get("usage"):
                self.pool.count(Usage(**usage))
        self._journal, self.pool.failed_before = journal, set(journal.failed)
        with closing(self.pool.client):
            yield

    def remark(self) -> str:
        """For the progress bar."""
        return f"{self.pool.tokens:,} tokens"

    def totals(self) -> Fields:
        return {"tokens": {"prompt": self.pool.usage.prompt_tokens, "completion": self.pool.usage.completion_tokens}}

    def answer(
        self, questions: Iterable[tuple[str, Question]], options: LabelOptions
    ) -> Iterator[dict[str, list[Label]]]:
        unusable: dict[str, list[Label]] = {}

        def requests() -> Iterator[tuple[str, Fields]]:
            for key, question in questions:
                try:
                    yield key, self._request(question, options)
                except UnusableRow as reason:
                    unusable[key] = [Label(problem=str(reason))]

        failure = None
        for key, outcome in self.pool.run(requests()):
            if isinstance(outcome, Failure):
                self.failed[key], failure = outcome.reason, outcome
                if outcome.refused:
                    self.refused.add(key)
                else:
                    self._journal.note_failure(key)
            else:
                yield {key: [self._label(outcome, options)]}
        yield unusable
        if failure and not self.pool.answers:
            raise self.pool.error_for(failure)

    def _request(self, question: Question, options: LabelOptions) -> Fields:
        messages = for_teacher(question.asked, self.recipe.data, options)
        request: Fields = {"messages": self._sent(messages), "max_tokens": options.max_new_tokens, "temperature": 0}
        if question.seed is not None:
            request |= {"temperature": RETRY_TEMPERATURE, "seed": question.seed}
        if tools := question.asked.get("tools"):
            request["tools"] = tools
        if options.schema or options.choices:
            # Strict mode wants every property required, which few of users' own schemas have.
            schema = options.schema.content if options.schema else choice_schema(options.choices)
            named = {"name": "answer", "schema": schema, "strict": not options.schema}
            request["response_format"] = {"type": "json_schema", "json_schema": named}
        if options.logprobs or options.choices or self.confidence:
            request |= {"logprobs": True, "top_logprobs": options.logprobs or (TOP_TOKENS if options.choices else 1)}
        return request

    def _sent(self, messages: list[Fields]) -> list[Fields]:
        """As the API has them: arguments are text, and each result names its call."""
        sent, open_calls = [], list[str]()
        for turn, message in enumerate(messages):
            content = message["content"]
            if isinstance(content, list):
                content = [one for part in content for one in self._parts(part)]
            one = {"role": message["role"], "content": content}
            if calls := message.get("tool_calls"):
                # Mistral's templates take only nine letters or digits.
                open_calls = [call.get("id") or f"c{turn:04d}{number:04d}" for number, call in enumerate(calls)]
                functions = [
                    call["function"] | {"arguments": json.dumps(call["function"]["arguments"])} for call in calls
                ]
                one["tool_calls"] = [
                    {"id": name, "type": "function", "function": function}
                    for name, function in zip(open_calls, functions, strict=True)
                ]
            if message["role"] == "tool":
                one["tool_call_id"] = message.get("tool_call_id") or (open_calls.pop(0) if open_calls else "")
            sent.append(one)
        return sent

    def _parts(self, part: Fields) -> Iterator[Fields]:
        """A video goes as its frames, which every server takes."""
        if part["type"] == "text":
            yield part
            return
        for picture in load(self.reader.frames_of(part), self.recipe.vision.max_pixels or PIXELS):
            picture.save(file := io.BytesIO(), "JPEG", quality=95)
            address = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
            yield {"type": "image_url", "image_url": {"url": address}}

    def _label(self, completion: Completion, options: LabelOptions) -> Label:
        choice = completion.choices[0]
        message, tokens = choice.message, choice.tokens
        text, reasoning = (message.content or "").strip(), message.reasoning_content or message.reasoning
        if not reasoning and text.startswith("<think>") and "</think>" in text:  # a server without a reasoning parser
            reasoning, text = (part.strip() for part in text.removeprefix("<think>").split("</think>", 1))
        confidence = math.exp(fmean(token.log_probability for token in tokens)) if tokens else None
        label = Label(text, confidence, choice.finish_reason in ("stop", "tool_calls", "eos", None))
        label.fields["usage"] = (completion.usage or Usage()).model_dump()
        extras = {"reasoning_content": reasoning, "tool_calls": list(map(_call, message.tool_calls or []))}
        label.fields |= {name: value for name, value in extras.items() if value}
        if message.refusal or choice.finish_reason == "content_filter":
            label.fields["refusal"] = message.refusal or "the server's content filter stopped it"
        elif not all(isinstance(call["function"]["arguments"], dict) for call in label.fields.get("tool_calls", [])):
            label.fields["malformed"] = "a tool call's arguments are not a JSON object"
        elif text and label.ended:
            self._follow_options(label, choice, options)
        return label

    def _follow_options(self, label: Label, choice: Choice, options: LabelOptions) -> None:
        tokens, client = choice.tokens, self.pool.client
        if (options.logprobs and not any(one.top_logprobs for one in tokens)) or (self.confidence and not tokens):
            flag = "--logprobs" if options.logprobs else "--min-confidence"
            raise InputError(f"{flag}: {client.url} gives no log-probabilities for {client.model}. Remove the flag.")
        if options.logprobs:
            label.fields["logprobs"] = stored_logprobs(
                (token.piece, [(other.piece, other.log_probability) for other in token.top_logprobs or []])
                for token in tokens
            )
        if options.schema:
            label.text = unfenced(label.text)
        if options.choices:
            value = parse_json(unfenced(label.text))
            said = str(value.get(FIELD)) if isinstance(value, dict) else label.text
            if chosen := matching_choice(said, options.choices):
                probabilities = choice_probabilities(tokens, chosen, options.choices)
                label.text, label.confidence = chosen, probabilities[chosen] if probabilities else label.confidence
                label.fields |= {"probabilities": probabilities} if probabilities else {}


def _call(call: ToolCall) -> dict[str, Any]:
    arguments = call.function.arguments
    if isinstance(arguments, str) and isinstance(parsed := parse_json(arguments or "{}"), dict):
        arguments = parsed
    identity = {"id": call.id} if call.id else {}
    return identity | {"type": "function", "function": {"name": call.function.name, "arguments": arguments}}
