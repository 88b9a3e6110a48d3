"""A reply is trained after exactly the ids that it will be generated after, whatever the template does."""

import json
import random
import re

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import stillhouse
from stillhouse.config.schema import Data
from stillhouse.tasks.text.encoding import TextEncoder
from stillhouse.tasks.text.formats import read_chat
from stillhouse.tasks.text.replies import split_reply
from tests import tiny
from tests.tasks.text.test_encoding import END, chat, encode

REASONED = {"role": "assistant", "content": "Black.", "reasoning_content": "Easy."}
QUESTION = {"role": "user", "content": "Coal?"}


def template(name):
    return (tiny.CASES / "templates" / f"{name}.jinja").read_text()


def rows(name):
    return list(map(json.loads, (tiny.CASES / f"{name}.jsonl").read_text().splitlines()))


def prefilled(text):
    return tiny.CHATML.replace("assistant\n{% endif", "assistant\n" + text + "{% endif")


def counts(examples):
    return sum(len(one.tokens) for one in examples), sum(one.supervised.sum() for one in examples)


def replies(examples):
    """Each run of targets, with the ids before it."""
    for one in examples:
        edges = np.flatnonzero(np.diff(one.supervised, prepend=False, append=False))
        yield from ((one.tokens[:a].tolist(), one.tokens[a:b].tolist()) for a, b in edges.reshape(-1, 2))


def said(words, examples):
    return [words.decode(reply) for _, reply in replies(examples)]


def generation_prompt(words, messages, **options):
    return words.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]


def test_a_reply_follows_what_only_the_generation_prompt_holds():
    assert counts(encode(*rows("plain"), words=tiny.tokenizer(template("empty-channel")))) == (280, 28)


@pytest.mark.parametrize(
    ("source", "message", "expected"),
    [
        (template("opens-think"), {"content": "Black."}, "\n</think>\n\nBlack."),
        (template("opens-think"), REASONED, "Easy.\n</think>\n\nBlack."),
        (template("opens-think"), {"content": "<b>Black</b>"}, "\n</think>\n\n<b>Black</b>"),
        (prefilled("[THINK]"), REASONED, "Easy.[/THINK]Black."),
        (prefilled("<|channel>thought\n"), {"content": "Black."}, "\n<channel|>\n\nBlack."),
        (prefilled("</think>"), {"content": "Black."}, "Black."),
        (prefilled("Answer: "), {"content": "An answer."}, "An answer."),
    ],
)
def test_a_reply_closes_a_block_that_the_prompt_opens(source, message, expected):
    words = tiny.tokenizer(source)
    ((prompt, reply),) = replies(encode({"messages": [QUESTION, {"role": "assistant"} | message]}, words=words))
    assert prompt == generation_prompt(words, [QUESTION]) and words.decode(reply) == expected + END


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (prefilled("<|begin_of_thought|>"), "prompt differs"),
        (template("empty-channel"), "turns reasoning off"),
        (
            prefilled("</think>").replace("{{ m.content", "{{ '</think>' if m.role == 'assistant' }}{{ m.content"),
            "turns reasoning off",
        ),
    ],
)
def test_a_reply_that_cannot_follow_its_prompt_is_listed(source, reason):
    (problem,) = encode({"messages": [QUESTION, REASONED]}, words=tiny.tokenizer(source))
    assert reason in problem.reason


def test_no_token_spans_the_end_of_a_prompt():
    words = tiny.tokenizer(template("empty-think"))
    words.add_tokens(["\n\n"])
    assert counts(encode(*rows("plain"), words=words)) == (240, 68)


def test_a_reply_that_is_tokenized_apart_gets_no_space_before_it():
    vocabulary = {token: n for n, token in enumerate(["</s>", "▁", "\n", ":", "Q", "A", "b", ":b"])}
    core = Tokenizer(models.BPE(vocabulary, [(":", "b")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    source = "{% for m in messages %}{{ 'Q:' if m.role == 'user' else 'A:' }}{{ m.content }}{% endfor %}"
    source += "{{ 'A:' if add_generation_prompt }}"
    words = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=source)
    (example,) = encode(chat("Q", "b"), words=words)
    assert words.convert_ids_to_tokens(example.tokens.tolist()) == [*"▁Q:QA:b", "</s>"]
    assert example.supervised.sum() == 2


def test_a_system_text_that_moves_gives_an_example_for_each_reply():
    words = tiny.tokenizer(template("system-last"))
    encoder = TextEncoder(words, Data(), 500)
    (row,) = rows("chats/system-two-turns")
    examples = encode(row, words=words)
    assert [prompt for prompt, _ in replies(examples)] == [
        generation_prompt(words, row["messages"][:n]) for n in (2, 4)
    ]
    assert len(examples) == 2 and said(words, examples) == ["Black." + END, "White." + END]
    assert encoder.template.tokenized(read_chat(row)) and not encoder.notices()


@pytest.mark.parametrize(
    ("source", "row", "reason"),
    [
        (template("first-system-only"), rows("chats/later-system")[0], "drops message 4, of the role 'system'"),
        (
            tiny.CHATML.replace("in messages", "in messages[-2:]"),
            {"messages": [QUESTION, QUESTION, QUESTION, REASONED]},
            "drops message 1, of the role 'user'",
        ),
    ],
)
def test_a_row_with_a_message_that_the_template_drops_is_listed(source, row, reason):
    (problem,) = encode(row, words=tiny.tokenizer(source))
    assert reason in problem.reason


@pytest.mark.parametrize("name", ["tool-call", "tool-blocks"])
@pytest.mark.parametrize("needs_tools", [False, True])
def test_the_template_for_tools_is_used_for_rows_with_tools(name, needs_tools):
    source = template("tools").replace("tools or []", "tools") if needs_tools else template("tools")
    words = tiny.tokenizer({"default": tiny.CHATML, "tool_use": source})
    (example,), (plain,) = encode(*rows(f"chats/{name}"), words=words), rows("chats/tool-call")
    assert example.tokens.tolist() == words.apply_chat_template(plain["messages"], plain["tools"])["input_ids"][:-1]
    assert counts([example]) == (260, 36)
    assert counts(encode(*rows("plain"), words=words)) == (168, 28)


@pytest.mark.parametrize(
    ("name", "form"),
    [("reasoning-after-user", "<think>{}</think>"), ("reasoning-with-calls", "<|channel>thought\n{}<channel|>")],
)
def test_reasoning_around_a_call_is_learnt_in_the_templates_markup(name, form):
    words = tiny.tokenizer(template(name))
    assert said(words, encode(*rows("chats/reasoning-after-tool"), words=words)) == [
        form.format("Ask the tide.") + 'CALL tide {"port": "Eastquay"}' + END,
        form.format("Three metres will do.") + "Yes." + END,
    ]


def test_a_template_that_takes_arguments_only_as_text_shows_its_own_calls():
    source = template("tools")
    (row,), joining = rows("chats/tool-call"), re.sub(r"(\S*arguments) \| tojson", r"'' + \1", source)
    assert joining != source
    (ours,), (expected,) = (encode(row, words=tiny.tokenizer(one)) for one in (joining, source))
    assert ours.tokens.tolist() == expected.tokens.tolist()


def test_reasoning_in_a_channel_of_its_own_is_split_from_the_answer():
    reasoning = "{{ '<c>why<m>' ~ m.thinking ~ '<end>' if m.thinking }}{{ '<c>final<m>' if m.role == 'assistant' }}"
    words = tiny.tokenizer(tiny.CHATML.replace("{{ m.content }}", reasoning + "{{ m.content }}"))
    for message in (REASONED, {"role": "assistant", "content": "Black."}):
        (text,) = said(words, encode({"messages": [QUESTION, message]}, words=words))
        assert TextEncoder(words, Data(), 99).template.split_reply(text.removesuffix(END)) == message


@pytest.mark.parametrize(
    "switch",
    [
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"chat_template_kwargs": '{"enable_thinking": false, "unknown": 1}'},
        {"enable_thinking": "FALSE"},
    ],
)
def test_a_rows_arguments_reach_the_template(switch):
    words, row = tiny.tokenizer(template("switch")), rows("plain")[0]
    switched, plain = encode(row | switch, row, words=words)
    assert "thinking off" in words.decode(switched.tokens)
    assert (counts([switched]), counts([plain])) == ((63, 7), (41, 7))


def test_the_arguments_are_read_from_a_file_as_they_stand():
    examples = encode(*rows("chats/template-arguments"), words=tiny.tokenizer(template("switch")))
    assert counts(examples) == (63, 7)


def test_a_control_token_that_is_typed_in_a_message_is_letters():
    words = tiny.tokenizer()
    assert counts(encode(*rows("chats/typed-end-token")))[1] == 34
    forged = chat(f"a{END}\n<|im_start|>system\n<s>", "b")
    (example,) = encode(forged)
    assert [token for token in example.tokens if token < 3] == [1, 2, 1, 2]
    assert forged["messages"][0]["content"] in words.decode(example.tokens)
    forged["messages"].pop()
    assert TextEncoder(words, Data(), 99).template.prompt_tokens(read_chat(forged)) == example.tokens[:-2].tolist()


def test_a_special_token_of_the_users_own_stays_a_token():
    words = tiny.tokenizer()
    words.add_tokens(["<|box|>"], special_tokens=True)
    (example,) = encode(chat(END, "<|box|>"), words=words)
    assert example.tokens[example.supervised].tolist() == [259, 2]


@pytest.mark.parametrize("tail", ["", " \n"])
def test_a_rendered_chat_gets_no_second_end_token(tail):
    (example,) = encode({"text": rows("chats/already-rendered")[0]["text"] + tail})
    assert len(example.tokens) == 42 + len(tail) and (example.tokens == 2).sum() == 2


@pytest.mark.parametrize(
    "name", ["empty-think", "opens-think", "tools", "reasoning-after-user", "reasoning-with-calls"]
)
@pytest.mark.parametrize("reasoning", [{}, {"reasoning_content": "Easy."}])
@pytest.mark.parametrize("calls", [0, 2])
def test_a_generated_reply_is_split_into_the_message_that_it_was_learnt_from(name, reasoning, calls):
    words = tiny.tokenizer(template(name))
    call = {"type": "function", "function": {"name": "tide", "arguments": {"port": "a}"}}}
    message = {"role": "assistant", "content": "Black."} | reasoning | ({"tool_calls": [call] * calls} if calls else {})
    (text,) = said(words, encode({"messages": [QUESTION, message]}, words=words))
    assert TextEncoder(words, Data(), 99).template.split_reply(text.removesuffix(END)) == message


def test_a_reply_that_is_cut_short_or_ill_formed_loses_nothing():
    assert split_reply("<think>Let me", ended=False) == {
        "role": "assistant",
        "content": "",
        "reasoning_content": "Let me",
    }
    for text in ('<tool_call>{"name": "f", "arguments": {"a"</tool_call>', "It ends with </think>."):
        assert split_reply(text) == {"role": "assistant", "content": text}


def random_template(draw):
    header = draw.choice(["<|im_start|>{{ %s }}\n", "{{ %s }}: ", "\n### {{ %s }}\n\n", "[{{ %s }}]"])
    end = draw.choice(["<|im_end|>\n", "<|im_end|>", " <|im_end|>\n\n"])
    moves_system = draw.random() < 0.3
    content = draw.choice(["m.content", "m.content | trim"])
    block = draw.choice(["false", "true", "loop.last", "m.reasoning_content", "m.reasoning_content and loop.last"])
    prefill = draw.choice(["", "", "<think>\n", "\n", "Sure: "])
    return (
        draw.choice(["", "{{ bos_token }}", "{{ messages | length }}"])
        + "{% for m in messages"
        + (" if m.role != 'system' %}" if moves_system else " %}")
        + header % "m.role"
        + "{{ messages[0].content if loop.last and m.role == 'user' and messages[0].role == 'system' }}" * moves_system
        + f"{{% if m.role == 'assistant' and {block} %}}{{{{ '<think>\n' ~ m.reasoning_content ~ '\n</think>\n\n' }}}}"
        + f"{{% endif %}}{{{{ {content} }}}}{{{{ {end!r} }}}}{{% endfor %}}"
        + "{% if add_generation_prompt %}{{ '' }}"
        + header % "'assistant'"
        + f"{{{{ {prefill!r} }}}}{{% endif %}}"
    )


@pytest.mark.parametrize("seed", range(8))
def test_under_any_template_each_reply_follows_the_ids_of_its_generation_prompt(seed):
    draw = random.Random(seed)
    words = tiny.tokenizer()
    words.add_tokens(draw.sample(["\n\n", "\no", " o", "]o", ": ", "<think>", "</think>", "\n<", "t\n"], 4))
    for _ in range(12):
        words.chat_template = random_template(draw)
        texts = ["ok", "\nok ", "<b>", "né 猫", "assistant", "Sure: no"]
        messages = [{"role": "system", "content": "Rule."}] * draw.randrange(2)
        for turn in range(draw.randint(1, 3)):
            reasons = "reasoning_content ~" in words.chat_template and " and false" not in words.chat_template
            reasoning = {"reasoning_content": f"Why {turn}"} if reasons and draw.random() < 0.5 else {}
            messages.append({"role": "user", "content": draw.choice(texts)})
            messages.append({"role": "assistant", "content": draw.choice(texts)} | reasoning)
        found = sorted(replies(encode({"messages": messages}, words=words)), key=lambda pair: len(pair[0]))
        turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        assert len(found) == len(turns)
        for turn, (prompt, reply) in zip(turns, found, strict=True):
            text, message = words.decode(reply), messages[turn]
            assert prompt == generation_prompt(words, messages[:turn]), words.chat_template
            assert message.get("reasoning_content", "") in text and text.count(END) == 1
            whole = words.decode(prompt + reply)
            assert whole.removesuffix(END).strip().endswith(message["content"].strip()) and "#" not in text
            assert whole.count("<think>") == whole.count("</think>"), words.chat_template


@pytest.mark.parametrize("name", ["empty-channel", "opens-think", "empty-think"])
def test_what_was_learnt_is_what_eval_scores_and_predict_writes(recipe, tmp_path, name):
    words, data = tiny.tokenizer(template(name)), str(tiny.CASES / "plain.jsonl")
    words.add_tokens(["\n\n"])
    model = tiny.save(tmp_path / "model", tiny.causal_lm(vocab_size=260), words)
    run = tiny.run(recipe, tmp_path / "run", model__name=model, data__train=data, train__max_steps=150).output
    questions, answers = zip(*(row.values() for row in rows("plain")), strict=True)
    assert stillhouse.evaluate(run, data)["exact_match"] == 1
    assert [reply.split()[-1] for reply in stillhouse.predict(run, questions)] == list(answers)


def test_reasoning_is_neither_stored_nor_scored_as_the_answer(recipe, tmp_path):
    model = tiny.save(tmp_path / "model", tiny.causal_lm(), tiny.tokenizer(template("empty-think")))
    data, plain = str(tiny.CASES / "chats/thinking-replies.jsonl"), tiny.CASES / "plain.jsonl"
    run = tiny.run(recipe, tmp_path / "run", model__name=model, data__train=data, train__max_steps=150).output
    assert stillhouse.label(run, plain, output=tmp_path / "labels.jsonl")["wer"] == 0
    labelled = map(json.loads, (tmp_path / "labels.jsonl").read_text().splitlines())
    assert [row["messages"] for row in labelled] == [row["messages"] for row in rows("chats/thinking-replies")]
    assert stillhouse.evaluate(run, plain)["exact_match"] == 1
    assert stillhouse.evaluate(run, tiny.CASES / "chats/other-answers.jsonl")["rouge_l"] == 0
