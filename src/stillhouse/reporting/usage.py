"""The model card's example, in the library that such a model is usually loaded with."""

from pathlib import Path
from typing import Any

HEADING = "## Use"
PLACE = "# this folder, or its id on the hub"
PIPELINES = {"classify": "text-classification", "tag": "token-classification"}
INPUTS = {"speech": "recording.wav", "audio": "recording.wav", "vision": "photo.jpg", "image": "photo.jpg"}


def usage(kind: str, medium: str | None, settings: dict[str, Any], folder: Path) -> list[str]:
    """The section's lines. `settings` are those that were saved with the model."""
    is_adapter = (folder / "adapter_config.json").exists()
    if kind == "text":
        code = _generating(settings, (folder / "chat_template.jinja").exists())
    elif kind == "embed" and not is_adapter:
        code = ["from sentence_transformers import SentenceTransformer", ""]
        code += [f'model = SentenceTransformer(".")  {PLACE}', 'print(model.encode(["Your input"]))']
    elif kind in PIPELINES and medium == "text" and not is_adapter:
        code = ["from transformers import pipeline", "", f'model = pipeline("{PIPELINES[kind]}", ".")  {PLACE}']
        code += ['print(model("Your input"))']
    else:
        given = INPUTS.get(medium or kind) or ("ACGU<mask>ACGU" if kind == "masked" else "Your input")
        code = ["import stillhouse", "", f'model = stillhouse.load(".")  {PLACE}', f'print(model("{given}"))']
    columns = [
        f"# Its {key.rpartition('.')[2]} was the column {name!r}."
        for key, name in settings.items()
        if ".columns." in key
    ]
    return [HEADING, "", "```python", *code, *columns, "```", ""]


def _generating(settings: dict[str, Any], is_chat: bool) -> list[str]:
    prompt = settings.get(f"data.tasks.{settings.get('data.task')}.prompt")
    code = ["from transformers import pipeline", "", f'model = pipeline("text-generation", ".")  {PLACE}']
    opening = f"{prompt}\n\n"
    code += [f'text = {opening!r} + "Your input"' if prompt else 'text = "Your input"']
    given = '[{"role": "user", "content": text}]' if is_chat else "text"
    call = f"model({given}, max_new_tokens=64, do_sample=False, return_full_text=False)"
    return [*code, f'print({call}[0]["generated_text"])']
