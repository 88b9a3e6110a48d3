import json
import re
from pathlib import Path

from stillhouse.tasks.text import generation
from tests import tiny

NOTEBOOK = Path(__file__).parents[2] / "notebooks/t4.ipynb"


def test_the_notebooks_cells_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    add = generation.Reply.add

    def end_early(reply, token, log_probability, stops):
        """A random model would end no reply, and `label` would keep none."""
        add(reply, stops[0] if len(reply.tokens) == 6 else token, log_probability, stops)

    monkeypatch.setattr(generation.Reply, "add", end_early)
    cells = [
        "".join(cell["source"]) for cell in json.loads(NOTEBOOK.read_bytes())["cells"] if cell["cell_type"] == "code"
    ]
    for seed, name in enumerate(sorted(set(re.findall(r"HuggingFaceTB/[\w-]+", "".join(cells))))):
        tiny.save(Path(name), tiny.causal_lm(seed=seed, max_position_embeddings=2048))
    assert cells[0].startswith("%pip install")
    names = {}
    for cell in cells[1:]:
        exec(cell, names)
    result = names["result"]
    assert result.after["held_out"]["forward_kl"] < result.before["held_out"]["forward_kl"]
    assert isinstance(names["reply"], str)
