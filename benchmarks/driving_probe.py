"""What SmolVLM learns from BDD100K's frames, beside what a linear probe finds in its frozen features.

    python -m benchmarks.driving_probe DATA OUTPUT

One adapter answers five questions about each frame, as fields. Its last step is scored, so the validation rows choose
nothing. The untrained model is asked each question plainly, and its answer is read generously. A probe is a logistic
regression on each feature's mean and maximum over the frame, with its penalty cross-validated on the training rows.
"""

import re

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.preprocessing import StandardScaler

import stillhouse
from benchmarks.driving import OUTPUT, SAYS, rows_of, written
from stillhouse.tasks.heads.scores import interval
from stillhouse.tasks.vision.scoring import UNDEFINED, fields_of

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MANY_CARS = 10  # the training frames' median is 9
QUESTION = "Describe the traffic."
PLAIN_QUESTIONS = {
    "pedestrians": "Is there a pedestrian in this frame? Answer yes or no.",
    "trucks": "Is there a truck in this frame? Answer yes or no.",
    "many cars": f"Are there {MANY_CARS} cars or more in this frame? Answer yes or no.",
    "weather": "What is the weather like?",
    "road": "Is this a city street, a highway or a residential street?",
}
SETTINGS = {
    "model.name": MODEL,
    "lora.rank": 16,
    "data.validation_share": 0,
    "train.batch_size": 4,
    "train.epochs": 4,
    "optim.lr": 5e-4,
}


def frames(split):
    """Each frame's path and labels. A third of them have weather and road."""
    scenes = {row["image"]: row for row in rows_of(f"bdd100k/timeofday_{split}.jsonl")}
    found = {}
    for row in rows_of(f"bdd100k/pedestrian_{split}.jsonl"):
        counts, scene = row["counts"], scenes.get(row["image"], {})
        shown = {"pedestrians": counts["person"], "trucks": counts["truck"], "many cars": counts["car"] >= MANY_CARS}
        labels = {name: "yes" if is_shown else "no" for name, is_shown in shown.items()}
        found[row["image"]] = labels | {"weather": scene.get("weather"), "road": scene.get("scene")}
    return {path: {name: label or UNDEFINED for name, label in labels.items()} for path, labels in found.items()}


def row_of(path, labels):
    known = {name: label.replace("_", " ") for name, label in labels.items() if label != UNDEFINED}
    question = QUESTION + " Add the weather and the road." * ("weather" in known)
    return {"image": path, "question": question, "answer": "; ".join(map(": ".join, known.items()))}


def trained_answers(train, validation):
    rows = written("traffic.json", [row_of(*frame) for frame in train.items()])
    run = stillhouse.train(SETTINGS | {"data.train": rows, "output": OUTPUT / "traffic"})
    asked = [row_of(*frame) for frame in validation.items()]
    return list(map(fields_of, stillhouse.load(run.model)(asked, max_new_tokens=32)))


@torch.no_grad()
def features(loaded, paths):
    """[frames, features] from the tower, and after the connector."""
    model, processor, tower, after = loaded.model, loaded._task.frozen_encoder.processor, [], []
    for path in paths:
        pixels = processor.pixels([Image.open(path)])["pixel_values"][0]
        states = model.get_encoder("image")(pixel_values=pixels).last_hidden_state
        for pooled, values in ((tower, states[0]), (after, model.model.connector(states)[0])):
            pooled.append(torch.cat([values.mean(0), values.amax(0)]).numpy())
    return np.stack(tower), np.stack(after)


def probe(known, labels, asked):
    scaler, penalties = StandardScaler().fit(known), {"C": np.logspace(-4, 0, 5)}
    search = GridSearchCV(LogisticRegression(max_iter=1000), penalties, cv=KFold(5, shuffle=True, random_state=0))
    return search.fit(scaler.transform(known), labels).predict(scaler.transform(asked))


def gain(right, other):
    low, high = interval(len(right), lambda drawn: right[drawn].mean() - other[drawn].mean())
    return f"{100 * (right.mean() - other.mean()):+.0f} ({100 * low:+.0f} to {100 * high:+.0f})"


def main():
    OUTPUT.mkdir(parents=True, exist_ok=True)
    train, validation = frames("train"), frames("validation")
    answers, untrained = trained_answers(train, validation), stillhouse.load(MODEL)
    known, asked = features(untrained, train), features(untrained, validation)
    print(
        "| Task | Rows | Majority | Untrained | Trained | Over majority | Over untrained | Probe | Over majority |",
        end="",
    )
    print(" After the connector |\n" + "|---" * 10 + "|")
    for name, question in PLAIN_QUESTIONS.items():
        labels, truths = (np.array([one[name] for one in split.values()]) for split in (train, validation))
        taught, scored = labels != UNDEFINED, truths != UNDEFINED
        labels, truths = labels[taught], truths[scored]
        majority = truths == max(set(truths), key=list(truths).count)
        rows = [
            {"image": path, "question": question}
            for path, is_scored in zip(validation, scored, strict=True)
            if is_scored
        ]
        replies = untrained(rows, max_new_tokens=2 if truths[0] in ("yes", "no") else 12)
        patterns = [rf"^{truth}\b" if truth in ("yes", "no") else SAYS.get(truth, truth) for truth in truths]
        plain = np.array([bool(re.search(one, reply.lower())) for one, reply in zip(patterns, replies, strict=True)])
        ours = np.array([answer.get(name, "").replace(" ", "_") for answer in answers])[scored] == truths
        tower, after = (probe(x[taught], labels, y[scored]) == truths for x, y in zip(known, asked, strict=True))
        cells = [name, len(truths), majority.sum(), plain.sum(), ours.sum(), gain(ours, majority), gain(ours, plain)]
        print("|", *(f"{cell} |" for cell in [*cells, tower.sum(), gain(tower, majority), after.sum()]), flush=True)


if __name__ == "__main__":
    main()
