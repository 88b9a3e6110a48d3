"""Tiny random RNA models, teachers and FASTA files."""

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForMaskedLM, PreTrainedTokenizerFast, T5Config, T5EncoderModel

from stillhouse.config.loading import load_recipe
from stillhouse.data.records import Record
from stillhouse.models.rna.config import RnaConfig
from stillhouse.models.rna.tokenizer import rna_tokenizer
from stillhouse.training.build import resolve_run

SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}
# Other names for the special tokens than ours, and another order for everything.
FOREIGN = ["U", "[SEP]", "G", "[MASK]", "R", "[PAD]", "C", "[CLS]", "A", "[UNK]", "N", "Y"]


def model(seed=0, **changes):
    torch.manual_seed(seed)
    return AutoModelForMaskedLM.from_config(RnaConfig(**SHAPE | changes)).eval()


def save(folder, seed=0, **changes):
    model(seed, **changes).save_pretrained(folder)
    rna_tokenizer(1205).save_pretrained(folder)
    return str(folder)


def bert_tokenizer(tokens, letters=True):
    core = Tokenizer(models.WordLevel({token: number for number, token in enumerate(tokens)}, unk_token="[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated") if letters else pre_tokenizers.Whitespace()
    ends = [(token, tokens.index(token)) for token in ("[CLS]", "[SEP]")]
    core.post_processor = processors.TemplateProcessing(single="[CLS] $A [SEP]", special_tokens=ends)
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "cls", "sep", "unk", "mask")}
    return PreTrainedTokenizerFast(tokenizer_object=core, **roles)


def save_encoder(folder, tokens=FOREIGN, kind="bert", letters=True, seed=1, **changes):
    """A masked model of one of transformers' own classes."""
    shape = {"vocab_size": len(tokens), "hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    shape |= {"intermediate_size": 32, "max_position_embeddings": 64, "initializer_range": 0.3}
    shape |= {"pad_token_id": tokens.index("[PAD]")}
    torch.manual_seed(seed)
    made = AutoModelForMaskedLM.from_config(AutoConfig.for_model(kind, **shape | changes))
    for name, weight in made.named_parameters():
        if name.endswith("bias"):  # they start at zero, which would hide a head's lost bias
            torch.nn.init.normal_(weight, std=0.3)
    made.save_pretrained(folder)
    bert_tokenizer(tokens, letters).save_pretrained(folder)
    return str(folder)


def save_mrna2vec(file, width=16, layers=2):
    """A checkpoint as mRNA2vec's pretraining writes it. Returns the encoder."""
    torch.manual_seed(2)
    config = T5Config(vocab_size=69, d_model=width, d_kv=width // 4, d_ff=4 * width, num_layers=layers, num_heads=4)
    encoder = T5EncoderModel(config).eval()
    torch.save({"encoder": {f"encoder.{name}": tensor for name, tensor in encoder.state_dict().items()}}, file)
    return encoder


def sequences(count, shortest=8, longest=40, seed=0):
    """Uniformly random."""
    random = np.random.default_rng(seed)
    return ["".join(random.choice(list("ACGU"), random.integers(shortest, longest + 1))) for _ in range(count)]


def write_fasta(path, rows):
    path.write_text("".join(f">row{number}\n{row}\n" for number, row in enumerate(rows)))
    return str(path)


def recipe(folder, **config):
    """Eleven sequences, four to an update, without validation."""
    return {
        "model.name": "rna-small",
        "model.config": SHAPE | config,
        "data.train": write_fasta(folder / "train.fasta", sequences(11)),
        "data.validation_share": 0,
        "train.batch_size": 4,
        "optim.lr": 1e-2,
        "engine.device": "cpu",
    }


def make_task(**keys):
    """In `keys`, `__` stands for the dot."""
    keys = {key.replace("__", "."): value for key, value in keys.items()}
    return resolve_run(load_recipe({"model.name": "rna-small"} | keys)).task


def encoded(task, *rows):
    """Rows are sequences, or mappings of fields."""
    fields = [{"sequence": row} if isinstance(row, str) else row for row in rows]
    return list(task.encode([Record("rows", line, row) for line, row in enumerate(fields, 1)], ""))
