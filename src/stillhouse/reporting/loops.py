"""Finds a model that loops. Its loss does not show that: each repeated token is a likely one."""

from stillhouse.data.words import repetition
from stillhouse.reporting.record import Run

WRITERS = ("text", "speech", "vision")
# Shares of word 4-grams that repeat. Small teachers repeat more than people do, so the first margin is the wider one.
OVER_REFERENCES, OVER_TEACHER = 0.3, 0.1


def loop_warning(run: Run, name: str) -> str | None:
    """Goes by the set's generated replies or, where validation generates none, by the report's samples."""
    if run.findings.get("modality") not in WRITERS:
        return None
    after = run.metrics("after", name)
    if "repetition" in after:
        where, ours, references = "replies", after["repetition"], after["reference_repetition"]
        teacher = run.metrics("teacher", name).get("repetition")
    elif outputs := run.model("after").get("outputs", {}).get(name):
        where, ours = "samples", _repetition(outputs)
        references = _repetition([sample["reference"] for sample in run.findings["samples"][name]])
        theirs = run.model("teacher").get("outputs", {}).get(name)
        teacher = _repetition(theirs) if theirs else None
    else:
        return None
    is_over_teacher = teacher is not None and ours > max(teacher, references) + OVER_TEACHER
    if not is_over_teacher and ours <= references + OVER_REFERENCES:
        return None
    beside = "" if teacher is None else f" and {teacher:.0%} in the teacher's"
    return (
        f"The model loops on “{name}”: {ours:.0%} of the word 4-grams in its {where} are repeats, against "
        f"{references:.0%} in the references{beside}."
    )


def _repetition(texts: list[list[list[str]]]) -> float:
    return repetition("".join(characters for characters, _ in spans) for spans in texts)
