"""How a run's start and its memory depend on the size of its corpus, on the first run and on the second.

python benchmarks/large_corpus.py [--rows 100000 1000000] [key=value ...]
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

STEPS = 100
TINY = """
import sys
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, PreTrainedTokenizerFast
words = Tokenizer(models.BPE({token: n for n, token in enumerate(["</s>", *"0123456789+="])}, []))
PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(sys.argv[1])
shape = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
LlamaConfig(vocab_size=13, bos_token_id=0, eos_token_id=0, **shape).save_pretrained(sys.argv[1])
"""


def train(words: list[str], output: Path) -> list[str]:
    """Wall and CPU seconds from the command's start to its first update, and its memory."""
    began, metrics = time.perf_counter(), output / "metrics.jsonl"
    process = psutil.Popen([sys.executable, "-m", "stillhouse", "train", *words, f"output={output}"])
    while not (metrics.exists() and '"train"' in metrics.read_text()):
        if process.poll() is not None:
            sys.exit("The run ended before its first update.")
        time.sleep(0.05)
    wall, cpu = time.perf_counter() - began, sum(process.cpu_times()[:2])
    if process.wait():
        sys.exit("The run failed.")
    last = [row for row in map(json.loads, metrics.read_text().splitlines()) if row["split"] == "train"][-1]
    return [f"{wall:.1f}", f"{cpu:.1f}", f"{last['memory_gb'] * 1e3:.0f}", f"{last['peak_memory_gb'] * 1e3:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[100_000, 1_000_000])
    options, overrides = parser.parse_known_args()
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        subprocess.run([sys.executable, "-c", TINY, folder / "model"], check=True)
        print(f"| Rows | Run | Seconds to the first update | CPU seconds | MB at step {STEPS} | Peak MB |")
        print("|---|---|---|---|---|---|")
        for rows in options.rows:
            with (data := folder / f"{rows}.jsonl").open("w") as file:
                file.writelines(json.dumps({"text": f"{n}+{n % 97}={n + n % 97}"}) + "\n" for n in range(rows))
            words = [f"model.name={folder / 'model'}", "model.init=random", f"data.train={data}", "track.samples=0"]
            words += [f"cache.dir={folder / 'cache'}", f"train.max_steps={STEPS}", "engine.device=cpu", *overrides]
            for run in ("first", "second"):
                print("|", " | ".join([f"{rows:,}", run, *train(words, folder / f"{run}-{rows}")]), "|", flush=True)


if __name__ == "__main__":
    main()
