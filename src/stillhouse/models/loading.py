"""Finds a model's configuration, tokenizer and weights, and turns the libraries' failures into advice."""

import difflib
import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from stillhouse.config.schema import Model, Recipe, Teacher
from stillhouse.errors import InputError, StillhouseError, causes, disk_remedy, first_line, lacks_memory
from stillhouse.models.files import model_file, optional_file, weight_files
from stillhouse.models.hub import hub_remedy, pinned, revision_of
from stillhouse.models.mapped import stored_dtype, widen_buffers
from stillhouse.models.quantized import quantize
from stillhouse.models.rna import mrna2vec
from stillhouse.models.rna.config import RnaConfig
from stillhouse.models.rna.tokenizer import rna_tokenizer

log = logging.getLogger(__name__)

# Shapes without weights: for each, what makes its configuration, and its tokenizer from that.
PRESETS = {"rna-small": (RnaConfig, lambda config: rna_tokenizer(config.max_position_embeddings))}
PICKLED = (
    "Only safetensors weights are loaded, as pickled ones can run code. Convert them first, safely, with "
    "`stillhouse convert MODEL --output DIR`."
)
UNLOADABLE = (OSError, ValueError, KeyError, TypeError, RuntimeError, ImportError, SafetensorError)


@dataclass
class ModelSource:
    """Everything about a model that is known before its weights load."""

    key: str  # "model" or "teacher", for messages
    base: str
    adapter: str | None
    config: Any
    random: bool
    reshaped: bool
    attention: str | None
    trust_remote_code: bool
    quantize: int | None = None  # the bits in which its frozen linear layers are held
    trains: bool = False  # it is the student of a training run

    def holder_of(self, *files: str) -> str:
        """An adapter's own files win: it may have another chat template than its base, for one."""
        return self.adapter if self.adapter and any(optional_file(self.adapter, file) for file in files) else self.base

    def processor(self, auto_class: Any) -> Any:
        """The tokenizer or processor."""
        if self.base in PRESETS:
            return PRESETS[self.base][1](self.config)
        name = self.holder_of("tokenizer_config.json", "processor_config.json")
        with explained(f"{self.key}.name", f"the tokenizer of {name}"):
            processor = auto_class.from_pretrained(
                name, revision=revision_of(name), trust_remote_code=self.trust_remote_code
            )
        tokenizer = getattr(processor, "tokenizer", processor)
        if hasattr(tokenizer, "all_special_ids") and len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"{self.key}.name: {name} has no tokenizer. Save the model's tokenizer beside it.")
        return processor


@contextmanager
def explained(key: str, what: str) -> Iterator[None]:
    try:
        yield
    except StillhouseError:
        raise
    except Exception as error:
        text, hub = str(error).lower(), hub_remedy(error)
        if lacks_memory(error) or not (hub or isinstance(error, UNLOADABLE)):
            raise
        if disk := next(filter(None, map(disk_remedy, causes(error))), None):
            remedy = f"{disk}. Downloads go to HF_HOME, which may be set to another folder."
        elif hub:
            remedy = hub
        elif "trust_remote_code" in text:
            remedy = f"If you trust its code, set {key.rsplit('.', 1)[0]}.trust_remote_code=true."
        elif "named model.safetensors" in text or "named adapter_model.safetensors" in text:
            remedy = PICKLED
            if not Path(what).exists():  # transformers says the same when it gets no answer
                remedy = f"The hub cannot be reached, or has no such file. Check the network. {remedy}"
        elif "size mismatch" in text:
            mismatch = next(line.strip() for line in str(error).splitlines() if "size mismatch" in line)
            remedy = f"{mismatch}\nName the base model that it was trained on, with any tokens that were added."
        else:
            remedy = "Check the name, and that its files are whole."
        raise InputError(f"{key}: cannot load {what}: {first_line(error)}\n{remedy}") from error


def find_model(settings: Model | Teacher, key: str) -> ModelSource:
    name = located(settings.name, f"{key}.name")
    student = settings if isinstance(settings, Model) else Model(name=name)
    if settings.quantize and (student.init == "random" or name in PRESETS or name.endswith(mrna2vec.SUFFIXES)):
        raise InputError(f"{key}.quantize needs trained weights in transformers' format. Remove the key.")
    if settings.quantize and find_spec("bitsandbytes") is None:
        raise InputError(f"{key}.quantize needs bitsandbytes. Install it: pip install 'stillhouse[quantize]'")
    if name in PRESETS:
        if student is not settings or student.adapter:
            raise InputError(f"{key}.name: the preset {name} has no weights. Train it, and name that run's folder.")
        config = _reshaped(PRESETS[name][0](), student.config)
        return ModelSource(key, name, None, config, True, bool(student.config), settings.attention, False)
    if name.endswith(mrna2vec.SUFFIXES) and Path(name).is_file():
        return ModelSource(key, name, None, mrna2vec.codon_config(name), False, False, settings.attention, False)
    name = at_revision(name, settings.revision, f"{key}.name")
    adapter = student.adapter and located(student.adapter, "model.adapter")
    adapter = adapter and at_revision(adapter, student.adapter_revision, "model.adapter")
    if adapter and _adapter_config(adapter, "model.adapter") is None:
        raise InputError(f"model.adapter: {adapter} has no adapter_config.json. Name a LoRA run's `model` folder.")
    if (own := _adapter_config(name, f"{key}.name")) is not None:
        if adapter or student.init == "random":
            raise InputError(f"model.name: {name} is an adapter. With model.adapter or model.init, name its base.")
        adapter, where = name, f"the base model of {name}"
        name = at_revision(located(own.get("base_model_name_or_path") or "", where), own.get("revision"), where)
    with explained(f"{key}.name", name):
        config = _config(name, key, settings.trust_remote_code)
    if not settings.trust_remote_code:
        _without_hub_kernels(config)
    if student.config:
        config = _reshaped(config, student.config)
    if getattr(config, "quantization_config", None):
        raise InputError(
            f"{key}.name: {name} is quantised already. Name its unquantised version, and set {key}.quantize."
        )
    attention = settings.attention
    if attention is None and getattr(config.get_text_config(), "attn_logit_softcapping", None):
        attention = "eager"  # sdpa cannot cap attention scores
    random, reshaped = student.init == "random", bool(student.config)
    return ModelSource(
        key, name, adapter, config, random, reshaped, attention, settings.trust_remote_code, settings.quantize
    )


def at_revision(name: str, revision: str | None, key: str) -> str:
    if revision and Path(name).exists():
        log.warning("%s: %s is a folder, so the revision %s has no effect.", key, name, revision)
    with explained(key, name):
        return pinned(name, revision)


def with_pinned_teachers(recipe: Recipe) -> Recipe:
    """Those of a mixture are looked up again later, and must then be the same."""
    for number, settings in enumerate(recipe.teachers):
        key = f"teachers.{number}"
        name = at_revision(located(settings.name, f"{key}.name"), settings.revision, f"{key}.name")
        recipe = recipe.updated({f"{key}.revision": revision_of(name)})
    return recipe


def revisions(recipe: Recipe, student: ModelSource, teacher: ModelSource | None) -> dict[str, str | None]:
    """The commits of the hub ids that the recipe names, by their keys."""
    if recipe.model.adapter:
        found = {"model.revision": revision_of(student.base), "model.adapter_revision": revision_of(student.adapter)}
    else:
        found = {"model.revision": revision_of(student.adapter or student.base)}
    if recipe.teacher and teacher:
        found["teacher.revision"] = revision_of(teacher.adapter or teacher.base)
    return found


def check_quantizing(recipe: Recipe, student: ModelSource) -> None:
    """Refuses what cannot work with quantised weights."""
    engine = recipe.engine
    if student.quantize and student.trains and not (recipe.lora or student.adapter):
        raise InputError("model.quantize: quantised weights cannot train. Set lora.rank=16, or remove the key.")
    models: dict[str, Model | Teacher] = {"model": recipe.model, **recipe.all_teachers}
    for key, settings in models.items():
        if settings.quantize and (engine.kind == "fsdp" or engine.stage == 3):
            raise InputError(
                f"{key}.quantize: FSDP and ZeRO stage 3 cannot shard quantised weights. Use engine.name=ddp or "
                "engine.zero_stage=2, or remove the key."
            )


def located(name: str, key: str) -> str:
    """A folder as an absolute path (for a run's folder, its model), or a preset or hub id as it is."""
    path = Path(name).expanduser()
    if name in PRESETS:
        return name
    if key.startswith(("teacher", "model.name", "MODEL")) and path.suffix in mrna2vec.SUFFIXES and not path.is_dir():
        if not path.is_file():
            raise InputError(f"{key}: there is no file {name}. Check the path of mRNA2vec's checkpoint.")
        return str(path.absolute())
    if name and path.is_dir():
        if (path / "run.json").exists() or (path / "distill.json").exists():
            if not (path / "model").is_dir():
                raise InputError(f"{key}: the run {name} has not saved a model yet. Let it train on.")
            path = path / "model"
        elif (path / "tensors-00000.safetensors").exists() or any(path.glob("step-*/state.json")):
            raise InputError(
                f"{key}: {name} is not a model. Name one checkpoint where its run left it, as RUN/checkpoints/step-N."
            )
        return str(path.resolve())
    if not name or path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(f"{key}: '{name}' is not a folder. Name a model's folder, or a hub id such as owner/model.")
    return name


def load_model(
    source: ModelSource,
    auto_class: Any,
    dtype: torch.dtype | str,
    may_lack: Callable[[Any, str], bool] = lambda model, parameter: False,
) -> Any:
    """The base model on the CPU. With dtype "auto" its weights stay mapped from their file, taking no memory yet.

    `may_lack` is asked about each parameter that the checkpoint has no weights for.
    """
    options = {"trust_remote_code": source.trust_remote_code}
    options |= {"attn_implementation": source.attention} if source.attention else {}  # type: ignore[dict-item]
    mapped = dtype == "auto" or source.quantize
    with explained(f"{source.key}.name", source.base):
        if source.random:
            return auto_class.from_config(source.config, dtype=torch.float32, **options)
        if isinstance(source.config, mrna2vec.CodonConfig):
            return mrna2vec.load_codon_encoder(source.base, source.config, dtype)
        _refuse_pickles(source)
        model, report = auto_class.from_pretrained(
            source.base,
            revision=revision_of(source.base),
            config=source.config,
            dtype=stored_dtype(source.base) if mapped else dtype,
            use_safetensors=True,
            use_kernels=False,  # on CUDA, the default fetches code from the hub and runs it
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    absent = sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])])
    if absent := [name for name in absent if not may_lack(model, name)]:
        remedy = "Set model.init=random to train that shape from scratch." if source.reshaped else "Check its files."
        raise InputError(
            f"{source.key}.name: {source.base} has no weights of the right shape for {len(absent)} parameters of a "
            f"{type(model).__name__}, such as {absent[0]}. {remedy}"
        )
    if mapped:
        widen_buffers(model)
    if source.quantize:
        quantize(model, source.quantize, model.dtype if isinstance(dtype, str) else dtype)
    _fix_generation_config(model, source)
    if source.reshaped and report["unexpected_keys"]:
        log.warning("model.config leaves out %d of the tensors of %s.", len(report["unexpected_keys"]), source.base)
    return model


def weights_digest(source: ModelSource) -> str:
    """Of a loaded model's files, from samples spread over each: training leaves hardly a block as it was."""
    files = [Path(source.base)] if Path(source.base).is_file() else []
    for name, marker in ((source.base, "config.json"), (source.adapter, "adapter_config.json")):
        if name and not source.random and not Path(name).is_file():
            found = weight_files(name, marker)  # a second copy, such as Mistral's `consolidated`, may come or go
            files += [path for path in found if "model" in path.name] or found
    if source.adapter and not source.random:  # its scale is not among its weights
        files.append(model_file(source.adapter, "adapter_config.json"))
    digest = hashlib.blake2b(f"{source.quantize} bits".encode() if source.quantize else b"", digest_size=16)
    for path in files:
        with path.open("rb") as file:
            size = path.stat().st_size
            for offset in range(0, size, max(4096, size // 1024)):
                file.seek(offset)
                digest.update(file.read(4096))
    return digest.hexdigest()


def _refuse_pickles(source: ModelSource) -> None:
    """In spite of `use_safetensors`, transformers loads any file that config.json or an index of shards names."""
    named = getattr(source.config, "transformers_weights", None) or "model.safetensors.index.json"
    files = [named]
    if named.endswith(".safetensors.index.json"):
        index = optional_file(source.base, named)
        files = list(json.loads(index.read_bytes())["weight_map"].values()) if index else []
    if pickled := [file for file in files if not file.endswith(".safetensors")]:
        raise InputError(f"{source.key}.name: {source.base} has its weights in {pickled[0]}. {PICKLED}")


def _without_hub_kernels(config: Any) -> None:
    """config.json may name a repository as its attention, whose code transformers would fetch and run."""
    for key in ("_attn_implementation", "_experts_implementation"):
        if "/" in str(getattr(config, key, None)):
            setattr(config, key, None)
    for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        _without_hub_kernels(part)


def _fix_generation_config(model: Any, source: ModelSource) -> None:
    """transformers loads settings that it refuses to save. Those that have no effect are dropped."""
    if (settings := getattr(model, "generation_config", None)) is None:
        return
    idle = [] if settings.do_sample else ["temperature", "top_p", "top_k", "min_p", "typical_p"]
    idle += [] if (settings.num_beams or 1) > 1 else ["length_penalty", "early_stopping"]
    for name in idle:
        setattr(settings, name, None)
    with explained(f"{source.key}.name", f"the generation_config.json of {source.base}"):
        settings.validate(strict=source.key == "model")


def _config(name: str, key: str, trust_remote_code: bool) -> Any:
    """ERNIE-RNA and its kin are known to transformers only once `multimolecule` is imported."""
    revision = revision_of(name)
    try:
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
    except ValueError:
        kind = PreTrainedConfig.get_config_dict(name, revision=revision)[0].get("model_type")
        if kind and kind not in CONFIG_MAPPING and find_spec("multimolecule"):
            import_module("multimolecule")
            return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
        if kind == "ernierna" or name.startswith("multimolecule/"):
            raise InputError(
                f"{key}.name: {name} needs the package multimolecule, which stillhouse does not install because it is "
                "under the AGPL. If that licence suits you, run `pip install multimolecule`."
            ) from None
        raise


def _adapter_config(name: str, key: str) -> dict[str, Any] | None:
    with explained(key, name):
        file = optional_file(name, "adapter_config.json")
        return json.loads(file.read_bytes()) if file else None


def _reshaped(config: Any, changes: dict[str, Any]) -> Any:
    """Builds the configuration anew, so that what it derives from the changed values is derived again."""
    values = config.to_dict()
    changes = {config.attribute_map.get(name, name): value for name, value in changes.items()}
    sizes = [
        config.attribute_map.get(name, name) for name in ("hidden_size", "num_attention_heads", "num_hidden_layers")
    ]
    for name, value in changes.items():
        if name not in values:
            nearest = difflib.get_close_matches(name, list(values), n=1, cutoff=0)[0]
            raise InputError(f"model.config.{name}: {config.model_type} has no such setting. Did you mean {nearest}?")
        if name in sizes and (type(value) is not int or value < 1):
            raise InputError(f"model.config.{name} must be a whole number above 0, not {value!r}.")
        values[name] = values[name] | value if isinstance(values[name], dict) and isinstance(value, dict) else value
    if "num_hidden_layers" in changes and values.get("layer_types") and "layer_types" not in changes:
        kinds = values["layer_types"]
        values["layer_types"] = [kinds[layer % len(kinds)] for layer in range(changes["num_hidden_layers"])]
    derived = values.get("head_dim") and config.head_dim * config.num_attention_heads == config.hidden_size
    if derived and "head_dim" not in changes:
        values["head_dim"] = values["hidden_size"] // values["num_attention_heads"]
    if values.get("num_key_value_heads") and values["num_attention_heads"] % values["num_key_value_heads"]:
        raise InputError("model.config: num_attention_heads must be a multiple of num_key_value_heads. Set both.")
    try:
        return type(config).from_dict(values)
    except Exception as error:  # each model's configuration raises its own kinds
        raise InputError(f"model.config: {' '.join(str(error).split())}") from error
