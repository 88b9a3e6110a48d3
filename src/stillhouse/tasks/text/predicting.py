"""`predict` for a language model: prompts, and the rows and chats of files, greedily or by sampling."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stillhouse.data.records import Record, UnusableRow
from stillhouse.errors import InputError
from stillhouse.tasks.heads.predicting import Answer, as_json
from stillhouse.tasks.inputs import input_rows, names_rows
from stillhouse.tasks.text.formats import Chat
from stillhouse.tasks.text.generation import generate, greedy, positions, sampler

if TYPE_CHECKING:
    from stillhouse.tasks.text.task import Text


@dataclass(frozen=True)
class Decoding:
    system: str | None = None  # for chats that have no system message
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    seed: int = 0
    beams: int = 1  # this and the next are for speech
    subtitles: str | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < float("inf"):
            raise InputError(f"--temperature is {self.temperature}. Give 0 for greedy decoding, or more to sample.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"--top-p is {self.top_p}. Give a share above 0, and at most 1.")
        if self.top_p < 1 and not self.temperature:
            raise InputError("--top-p is for sampling. Add --temperature, such as 0.7.")
        if not isinstance(self.beams, int) or self.beams < 1:
            raise InputError(f"--beams is {self.beams}. Give 1 for greedy decoding, or more for beam search.")
        if self.subtitles not in (None, "srt", "vtt"):
            raise InputError(f"--subtitles is '{self.subtitles}'. Give srt or vtt.")


def predict_replies(
    task: "Text", model: Any, inputs: Sequence[str], max_new_tokens: int, decoding: Decoding
) -> Iterator[tuple[str, str]]:
    """A reply under the chat template or, for a model that has none, the text's continuation."""
    limit, named, prompts = positions(model.config), [], list[list[int]]()
    for word in inputs:
        is_file = names_rows(word)
        rows = input_rows([word], lambda spec: task.open(spec, "INPUT", "test"), task.recipe.data.columns, "prompt")
        for name, record in rows:
            place = name if is_file else f"Input {len(prompts) + 1}"
            try:
                prompts.append(_prompt(task, _chat(task, record, is_file), decoding.system))
            except UnusableRow as reason:
                raise InputError(f"{place}: {reason}. Fix that input.") from None
            if not 0 < len(prompts[-1]) < limit:
                raise InputError(f"{place} has {len(prompts[-1])} tokens; the model takes 1 to {limit - 1}.")
            named.append((name, record.fields if is_file else {}))

    stops, size = task.stops(model, task.prompts_as_chat), task.recipe.train.batch_size
    for start in range(0, len(prompts), size):
        batch = prompts[start : start + size]
        seeds = [[decoding.seed % 2**64, start + number] for number in range(len(batch))]
        choose = sampler(seeds, decoding.temperature, decoding.top_p) if decoding.temperature else greedy
        for number, reply in enumerate(generate(model, batch, stops, max_new_tokens, choose=choose), start):
            (name, columns), text = named[number], task.tokenizer.decode(reply.content)
            answer = Answer(text)
            answer.fields, answer.columns = {}, as_json(columns)
            yield name, answer if columns else text


def _chat(task: "Text", record: Record, is_row: bool) -> Chat:
    """With its task's prompt, and without a reply that the row may have."""
    # `label`'s parts build on the tasks, so they cannot be imported before those.
    from stillhouse.tasks.label_options import LabelOptions
    from stillhouse.tasks.text.questions import for_teacher, task_of, text_question

    data = task.recipe.data
    if is_row:
        asked = text_question(record, data, LabelOptions()).asked
    else:
        asked = {"messages": [{"role": "user", "content": record.fields["prompt"]}]} | task_of({}, data.task)
    return Chat(for_teacher(asked, data, LabelOptions()), asked.get("tools"), asked.get("chat_template_kwargs", {}))


def _prompt(task: "Text", chat: Chat, system: str | None) -> list[int]:
    if system and chat.messages[0]["role"] != "system":
        chat.messages.insert(0, {"role": "system", "content": system})
    if task.prompts_as_chat:
        return task.encoder.template.prompt_tokens(chat)
    if len(chat.messages) > 1:
        raise UnusableRow("this model continues text, and takes no system message or earlier turns")
    return task.tokenizer(chat.messages[0]["content"], verbose=False)["input_ids"]
