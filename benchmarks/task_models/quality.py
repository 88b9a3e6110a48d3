"""The quality figures of classifiers, taggers, regressors and embedding models.

    python -m benchmarks.task_models.quality DATA RUNS [NAME ...]

DATA holds banking77/, wnut17/, stsb/, xquad_retrieval/, utr_mrl/, rfam/, clothing/ and fsdd/. Each NAME is one of the
functions below; the default is all. Finished runs in RUNS are scored again, not trained again.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import stillhouse
from benchmarks.task_models import plain_tagger
from stillhouse.config.loading import load_recipe

SMALL, LARGE = (f"sentence-transformers/all-MiniLM-L{layers}-v2" for layers in (6, 12))
NARROW_RNA = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
NARROW_RNA |= {"num_attention_heads": 4, "num_key_value_heads": 4, "pairing_bias": False}


def train(output: Path, model: str | Path, data: Path | list[Path], keys: dict | None = None) -> stillhouse.Result:
    began = time.process_time()
    data = list(map(str, data)) if isinstance(data, list) else data
    result = stillhouse.train({"output": output, "model.name": model, "data.train": data} | (keys or {}))
    seconds = time.process_time() - began
    print(f"= {output.name}: step {result.best_step or result.steps} of {result.steps}, {seconds:.0f} s of CPU time")
    return result


def score(model: str | Path, data: Path, *names: str) -> float:
    """Prints each score with its interval and its baseline, and returns the first."""
    found = stillhouse.evaluate(model, data)
    for name in names:
        (low, high), baseline = found[f"{name}_interval"], found[f"baseline_{name}"]
        title = f"{Path(model).name} on {data.name}"
        print(f"= {title}: {name} {found[name]:.4f} ({low:.4f} to {high:.4f}), baseline {baseline:.4f}", flush=True)
    return found[names[0]]


def int8(run: Path, data: Path) -> None:
    if not (output := run.with_name(f"{run.name}-int8")).exists():
        stillhouse.export(run, format="onnx", quantize="int8", data=data, output=output)
    print(f"= {output.name}: {''.join((output / 'export.json').read_text().split())}", flush=True)


def banking77(data: Path, runs: Path) -> None:
    run = train(runs / "banking77", SMALL, data / "banking77/train.csv").output
    score(run, data / "banking77/test.csv", "accuracy", "f1")
    int8(run, data / "banking77/test.csv")


def five_shot(data: Path, runs: Path) -> None:
    run = train(runs / "five-shot", SMALL, data / "banking77/seed.csv").output
    score(run, data / "banking77/test.csv", "accuracy", "f1")


def five_shot_distilled(data: Path, runs: Path) -> None:
    seed, unlabelled, test = (data / "banking77" / name for name in ("seed.csv", "unlabelled.txt", "test.csv"))
    teacher = train(runs / "five-shot-teacher", LARGE, seed).output
    score(teacher, test, "accuracy")
    keys = {"teacher.name": teacher, "train.epochs": 1}
    score(train(runs / "five-shot-student", SMALL, [seed, unlabelled], keys).output, test, "accuracy", "f1")


def _score_tagger(run: Path, data: Path) -> None:
    """The plain loop takes each word's likeliest tag, so that score is given too."""
    score(run, data, "f1")
    print(f"= {run.name}, word by word: f1 {stillhouse.evaluate(run, data, ['head.viterbi=false'])['f1']:.4f}")


def wnut17(data: Path, runs: Path) -> None:
    files = {name: data / "wnut17" / f"{name}.conll" for name in ("train", "validation", "test")}
    keys = {"data.validation": files["validation"]}
    run = train(runs / "wnut17", SMALL, files["train"], keys).output
    _score_tagger(run, files["test"])
    int8(run, files["test"])


def wnut17_plain(data: Path, runs: Path, seed: int = 0) -> None:
    """With the epochs, batch size and rate of `wnut17`."""
    recipe = load_recipe(runs / "wnut17" / "recipe.yaml")
    settings = int(recipe.train.epochs), recipe.train.batch_size, recipe.optim.lr
    f1 = plain_tagger.test_f1(SMALL, data / "wnut17", *settings, seed)
    print(f"= a plain loop on test.conll, seed {seed}: f1 {f1:.4f}", flush=True)


def wnut17_seeds(data: Path, runs: Path) -> None:
    """Both again, with two more seeds."""
    for seed in (1, 2):
        keys = {"data.validation": data / "wnut17/validation.conll", "train.seed": seed, "track.samples": 0}
        run = train(runs / f"wnut17-{seed}", SMALL, data / "wnut17/train.conll", keys).output
        _score_tagger(run, data / "wnut17/test.conll")
        wnut17_plain(data, runs, seed)


def _halved(student: Path, rows: Path, test: Path, metric: str) -> None:
    whole = score(LARGE, test, metric)
    if not student.exists():
        print("=", stillhouse.shrink(LARGE, size=0.5, data=rows, output=student))
    print(f"= {student.name}: {score(student, test, metric) / whole:.1%} kept", flush=True)


def _distilled(student: Path, rows: Path, test: Path, metric: str) -> None:
    keys = {"teacher.name": LARGE, "train.epochs": 1}
    run = train(student.with_name(f"{student.name}-distilled"), student, rows, keys).output
    score(run, test, metric)
    int8(run, test)


def stsb(data: Path, runs: Path, step: Callable = _halved) -> None:
    step(runs / "stsb-pruned", data / "stsb/train.csv", data / "stsb/test.csv", "spearman")


def stsb_distilled(data: Path, runs: Path) -> None:
    stsb(data, runs, _distilled)


def xquad(data: Path, runs: Path, step: Callable = _halved) -> None:
    """It has no test set, so the validation set is only scored."""
    folder = data / "xquad_retrieval"
    step(runs / "xquad-pruned", folder / "train.jsonl", folder / "validation.jsonl", "ndcg_10")


def xquad_distilled(data: Path, runs: Path) -> None:
    xquad(data, runs, _distilled)


def utr_mrl(data: Path, runs: Path) -> None:
    """Here too the validation set is only scored."""
    rows, test = data / "utr_mrl/train.csv", data / "utr_mrl/validation.csv"
    run = train(runs / "utr-random", "rna-small", rows, {"model.config": NARROW_RNA}).output
    score(run, test, "spearman", "pearson", "rmse")
    int8(run, test)


def utr_mrl_pretrained(data: Path, runs: Path) -> None:
    keys = {"model.config": NARROW_RNA | {"local_init": True}}
    keys |= {"data.max_length": 132, "data.overlong": "skip", "data.max_unusable": 0.7}
    keys |= {"train.batch_size": 32, "train.micro_batch_tokens": 4096, "train.max_steps": 400, "optim.lr": 2e-3}
    pretrained = train(runs / "rfam", "rna-small", data / "rfam/train.fasta", keys).output
    run = train(runs / "utr-pretrained", pretrained, data / "utr_mrl/train.csv").output
    score(run, data / "utr_mrl/validation.csv", "spearman", "pearson", "rmse")


def clothing(data: Path, runs: Path) -> None:
    keys = {"data.validation": data / "clothing/validation"}
    run = train(runs / "clothing", "facebook/dinov2-small", data / "clothing/train", keys).output
    score(run, data / "clothing/test", "accuracy")


def fsdd(data: Path, runs: Path) -> None:
    """The validation set has a speaker of its own, and is only scored."""
    run = train(runs / "fsdd", "openai/whisper-tiny", data / "fsdd/train.jsonl", {"data.columns.label": "text"}).output
    score(run, data / "fsdd/validation.jsonl", "accuracy")
    int8(run, data / "fsdd/validation.jsonl")


ALL = (
    *(five_shot, five_shot_distilled, banking77, wnut17, wnut17_plain, wnut17_seeds, stsb, stsb_distilled),
    *(xquad, xquad_distilled, utr_mrl, utr_mrl_pretrained, clothing, fsdd),
)

if __name__ == "__main__":
    named = {measure.__name__: measure for measure in ALL}
    for name in sys.argv[3:] or named:
        named[name](Path(sys.argv[1]), Path(sys.argv[2]))
