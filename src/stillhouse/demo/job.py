"""The demo's job: turn a sentence about a made-up person into JSON. The rows are made by rule, from word lists."""

import json
import random

PROMPT = "Convert to JSON with keys name, job, city. Reply with JSON only.\n"
WORDS = {
    "name": "Maria Tom Aiko Omar Lena Ravi Sofia Chen Ivan Nora Pablo Emma Kofi Anna Hugo Zara Liam Mei Elena Yusuf",
    "job": "nurse baker pilot teacher dentist farmer lawyer painter chef driver judge plumber singer tailor chemist "
    "barber writer dancer banker sailor",
    "city": "Lisbon Oslo Lima Cairo Dublin Tokyo Madrid Nairobi Vienna Toronto Seoul Athens Prague Boston Delhi "
    "Berlin Sydney Rome Havana Warsaw",
}
SENTENCES = (
    "{name}, a {age}-year-old {job}, moved to {city} last May.",
    "{name} is {age} and works as a {job} in {city}.",
    "Our new {job} is {name}, who is {age} and lives in {city}.",
    "In {city} we met {name}, a {job} with two dogs.",
    "The {job} from {city} is called {name}.",
    "{name} has been a {job} in {city} for six years.",
    "Ask {name}, the best {job} in all of {city}.",
    "At {age}, {name} became a {job} and settled in {city}.",
)
UNSEEN_SENTENCES = (
    "A {job} named {name} won the {city} marathon at {age}.",
    "{city} is home to {name}, who is a {job} and loves chess.",
    "Yesterday {name} flew back to {city} to work as a {job}.",
    "Few people in {city} know that {name}, {age}, is a {job}.",
)
UNSEEN_WORDS = 6  # of each list


def make_rows(count: int, held_out: bool) -> list[dict[str, str]]:
    """Held-out rows share no name, job, city or sentence pattern with the others."""
    draw = random.Random(held_out)
    part = slice(-UNSEEN_WORDS, None) if held_out else slice(-UNSEEN_WORDS)
    sentences = UNSEEN_SENTENCES if held_out else SENTENCES
    rows = []
    for number in range(count):
        facts = {key: draw.choice(words.split()[part]) for key, words in WORDS.items()}
        sentence = sentences[number % len(sentences)].format(**facts, age=draw.randint(23, 64))
        rows.append({"question": PROMPT + sentence, "answer": json.dumps(facts, indent=2)})
    return rows


def is_right(reply: str, answer: str) -> bool:
    """The reply is valid JSON with the answer's keys and values each once and no others, in any case and spacing."""
    try:
        ours, theirs = (json.loads(text.lower(), object_pairs_hook=sorted) for text in (reply, answer))
        return bool(ours == theirs)
    except (ValueError, TypeError):  # TypeError: a repeated key whose values cannot be sorted
        return False
