"""The demo's job: turn a sentence about a made-up person into YAML. The sentences are made by rule, from word lists."""

import random
import re

PROMPT = "Convert the text to YAML with keys name, job and city. Reply with YAML only.\nText: "
HEADING = "YAML:\n\n"  # how the teacher most often begins
ANSWER = HEADING + "```yaml\nname: {name}\njob: {job}\ncity: {city}\n```"
BLOCK = re.compile(r"```yaml\n(.*?)```", re.DOTALL)
WORDS = {
    "name": "Maria Tom Aiko Omar Lena Ravi Sofia Chen Ivan Nora Pablo Emma Kofi Anna David Fatima Peter Ingrid Carlos "
    "Priya George Olga Ahmed Julia Kenji Sarah Lucas Amara Henry Clara Diego Alice Samuel Rosa Victor Grace Felix "
    "Laura Oscar Nina Martin Hannah Marco Leila Simon Ruth Daniel Irene Hugo Zara Liam Mei Elena Yusuf",
    "job": "nurse baker pilot teacher dentist farmer lawyer painter chef driver judge plumber singer tailor doctor "
    "butcher carpenter florist gardener journalist librarian mechanic miner photographer poet professor scientist "
    "soldier surgeon translator waiter designer firefighter musician pharmacist potter programmer reporter sculptor "
    "coach cashier cook historian manager nanny priest therapist welder chemist barber writer dancer banker sailor",
    "city": "Lisbon Oslo Lima Cairo Dublin Tokyo Madrid Nairobi Vienna Toronto Seoul Athens Prague Boston Paris London "
    "Chicago Mumbai Lagos Munich Milan Denver Geneva Istanbul Bangkok Helsinki Montreal Seattle Naples Glasgow Beijing "
    "Jakarta Manila Brussels Budapest Dallas Houston Kyoto Melbourne Miami Moscow Santiago Stockholm Venice Zurich "
    "Amsterdam Hamburg Dubai Delhi Berlin Sydney Rome Havana Warsaw",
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
    "Last week a {job} called {name} arrived in {city}.",
    "My friend {name} left for {city} to be a {job}.",
    "{city} has a famous {job}, and that is {name}.",
    "Everyone in {city} likes {name} the {job}.",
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
        rows.append({"question": PROMPT + sentence, "answer": ANSWER.format(**facts)})
    return rows


def without_chatter(reply: str) -> str:
    """The first whole block of YAML, under the usual heading. A reply without one stays as it is."""
    block = BLOCK.search(reply)
    return HEADING + block[0] if block else reply


def is_plausible(reply: str, question: str) -> bool:
    """What can be checked without the answer: the three keys, each once, with three words of the sentence."""
    pairs, words = _pairs(reply), re.findall(r"\w+", question.removeprefix(PROMPT).lower())
    values = {value for _, value in pairs if value in words}
    return [key for key, _ in pairs] == sorted(WORDS) and len(values) == len(WORDS)


def is_right(reply: str, answer: str) -> bool:
    """The reply has one whole block of YAML, with the answer's keys and values each once and no others, in any case."""
    return _pairs(reply) == _pairs(answer)


def _pairs(reply: str) -> list[tuple[str, ...]]:
    """The keys and values in its fenced block, in lower case and sorted. Without such a block there are none."""
    blocks = BLOCK.findall(reply.lower())
    lines = [re.fullmatch(r'(\w+): +("?)(.+)\2', line) for line in blocks[0].splitlines()] if len(blocks) == 1 else []
    return sorted(line.group(1, 3) for line in lines if line) if all(lines) else []
