"""Every recipe key, with its type, default and meaning, and the combinations that are refused.

A default of None on a number or list means "derived from the model or the data"; `recipe.yaml` holds the result.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from stillhouse.config.engine import Engine
from stillhouse.config.head import Head
from stillhouse.config.masked import Masked
from stillhouse.config.section import Names, Section, Text
from stillhouse.config.server import Server, Url
from stillhouse.config.speech import Speech
from stillhouse.config.text import TextSection
from stillhouse.config.track import Track
from stillhouse.config.vision import Vision

ClassWeights = dict[Text, Annotated[float, Field(ge=0)]]


class Model(Section):
    name: Text
    """A hub id, a model folder, an adapter folder, or the preset `rna-small`."""
    head: Literal["auto", "language", "classify", "tag", "regress", "embed", "pairs"] = "auto"
    """What the model learns to give. `auto` follows from the checkpoint and the rows, and the run says which."""
    revision: Text | None = None
    """For a hub id: a branch, tag or commit. Default: `main`. The run records the commit, and resumes with it."""
    init: Literal["pretrained", "random"] = "pretrained"
    """Where the weights come from. `random` takes only the shape and the tokenizer."""
    config: dict[str, Any] = {}
    """Changes to the model's configuration, such as `num_hidden_layers`."""
    adapter: Text | None = None
    """A LoRA adapter to go on from."""
    adapter_revision: Text | None = None
    """As `revision`, for an adapter on the hub."""
    freeze: Names | None = None
    """Modules that get neither training nor LoRA, such as `embed_tokens`."""
    dropout: bool = True
    """`false` trains without the model's own dropout. The saved configuration keeps its rates."""
    attention: Text | None = None
    """A transformers attention back end: `sdpa`, `eager`, `flash_attention_2`. Default: one that suits the model."""
    quantize: Literal[4, 8] | None = None
    """Hold the frozen base in this many bits while LoRA trains (QLoRA). Needs the extra `[quantize]`."""
    trust_remote_code: bool = False
    """Run the Python code in the model's repository."""
    url: Url | None = None
    """For `label` and `eval`: the base address of an OpenAI-compatible server. The name is then the server's."""


class Teacher(Section):
    name: Text
    """A hub id, a model or adapter folder, or mRNA2vec's `.pt` file. Without a teacher there is no distillation."""
    revision: Text | None = None
    """As `model.revision`."""
    attention: Text | None = None
    """As `model.attention`."""
    quantize: Literal[4, 8] | None = None
    """Hold the teacher in this many bits. Needs the extra `[quantize]`."""
    trust_remote_code: bool = False
    """As `model.trust_remote_code`."""
    url: Url | None = None
    """For `eval` and `distill`: as `model.url`."""
    prompt: Text | None = None
    """An instruction that the teacher reads before each row, and the student does not. In `train`, for text models."""


class WeightedTeacher(Teacher):
    weight: float = Field(default=1.0, gt=0)
    """Its share of the mixture, against the row's other teachers. Without a token head, the default `loss.hidden`."""
    tasks: Names = []
    """The `data.tasks` that it teaches. Default: all rows."""


class Lora(Section):
    rank: int = Field(default=16, ge=1)
    """The adapter's rank. Without any `lora` key, all weights train."""
    alpha: float | None = Field(default=None, gt=0)
    """The adapter is scaled by alpha / rank. Default: twice the rank."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on the adapter's input."""
    targets: Names | None = None
    """Names of the modules to adapt, such as `q_proj`, or `experts`. Default: all but the head and routers."""


class DataTask(Section):
    train: Text | None = None
    """The task's data. Without it, the task takes the rows of `data.train` whose `task` field names it."""
    validation: Text | None = None
    """The task's validation data."""
    prompt: Text | None = None
    """An instruction put before the first user message of each row, with a blank line between. It replaces nothing."""
    share: float | None = Field(default=None, gt=0, le=1)
    """The task's share of the examples drawn. Default: each row once per epoch."""
    weight: float = Field(default=1.0, ge=0)
    """Multiplies the loss of the task's tokens."""
    weight_per: Literal["token", "example"] = "token"
    """`example`: each of the task's examples counts as much as the update's average one, however short its reply."""
    class_weights: ClassWeights = {}
    """For this task, in place of `loss.class_weights`."""
    score: Literal["yes_no", "class", "fields", "text"] | None = None
    """How a vision-language model's answers are scored. Default: as the reference answers suggest."""


class Stage(Section):
    until_epoch: int = Field(ge=1)
    """The stage's last epoch. After the last stage, all rows are drawn."""
    difficulties: Names = Field(min_length=1)
    """The values of the rows' `difficulty` field that are drawn. Rows without one are always drawn."""

    @field_validator("difficulties", mode="before")
    @classmethod
    def _as_rows_have_them(cls, value: Any) -> Any:
        values = value.split(",") if isinstance(value, str) else value if isinstance(value, list) else [value]
        return [str(one).strip().lower() if type(one) in (str, int) else one for one in values]


class Data(Section):
    train: Text | list[Text] | None = None
    """A file, folder, glob or hub data set, or a list of them."""
    validation: Text | list[Text] | dict[str, Text] | None = None
    """One set, a list, or a mapping from names to sets. The first picks the best model."""
    validation_share: float | None = Field(default=None, ge=0, lt=1)
    """Without `validation`, the share held out by content; 0 for none. Default: 5%, at most about 1,000 examples."""
    group_by: Names = []
    """A field, such as `video`, whose rows are held out together. Of several fields, each row's first counts."""
    max_length: int | None = Field(default=None, ge=2)
    """The most tokens in an example. Default: the models' own limit, at most 2,048."""
    language: Text | None = None
    """The spoken language of rows that name none."""
    mode: Literal["auto", "pretrain", "sft"] = "auto"
    """Text only. `pretrain`: every token is a target, in chats too. `sft`: only replies, so documents are unusable."""
    overlong: Literal["cut", "skip"] = "cut"
    """What happens to a chat whose reply passes the limit. It is listed either way.
    For a masked model, `cut` leaves a long sequence to `masked.windows`."""
    columns: dict[str, Text] = {}
    """Our field names mapped to yours, such as `{prompt: query, completion: reply}`."""
    ignore: Names = []
    """Columns that mean nothing here, though they look like a switch, a weight, a split, a label or a medium."""
    max_unusable: float = Field(default=0.2, ge=0, le=1)
    """The run stops when a larger share of a set's rows is unusable."""
    mix: Text | None = None
    """General data to mix in, so that the model keeps what it knows."""
    mix_share: float = Field(default=0.25, gt=0, lt=1)
    """The share of the examples drawn from `mix`."""
    tasks: dict[str, DataTask] = {}
    """Named tasks."""
    task: Text | None = None
    """The task, and so the prompt, of all of `validation`, of `eval`'s data and of `predict`'s inputs."""
    curriculum: list[Stage] = []
    """Stages of difficulty, in order."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.validation_share and (self.validation or any(task.validation for task in self.tasks.values())):
            raise ValueError("validation_share holds rows out only when no validation data is named; remove one")
        ends = [stage.until_epoch for stage in self.curriculum]
        if ends != sorted(set(ends)):
            raise ValueError("each curriculum stage must end in a later epoch than the one before")
        if self.mix and "mix" in self.tasks:
            raise ValueError("data.mix is the task named 'mix'; give your own task another name")
        if odd := [name for name in self.tasks if "." in name or not name]:
            raise ValueError(f"'{odd[0]}' cannot be part of a key; name the task with a word that has no dot")
        if self.task and self.tasks and self.task not in self.tasks:
            raise ValueError(f"task is '{self.task}', which is none of the tasks: {', '.join(self.tasks)}")
        return self


class Taid(Section):
    start: float = Field(default=0.4, ge=0, le=1)
    """The teacher's share `t` of the target at the first step."""
    end: float = Field(default=1.0, ge=0, le=1)
    """The ceiling of `t`, which it reaches after the last update. That update's own `t` is one step short."""
    alpha: float = Field(default=5e-4, ge=0)
    """The step size of the adaptive part."""
    beta: float = Field(default=0.99, ge=0, lt=1)
    """The momentum of the adaptive part."""
    adaptive: bool = True
    """If false, `t` rises linearly."""


class Loss(Section):
    ce: float = Field(default=1.0, ge=0)
    """The weight of cross-entropy with the data's tokens."""
    distill: float | None = Field(default=None, ge=0)
    """The weight of the divergence from the teacher. Default: 1 with a teacher, or with rows that have `logprobs`."""
    divergence: Text = "forward_kl"
    """`forward_kl`, `reverse_kl`, `jsd`, `skew_kl`, `skew_reverse_kl`, `tvd` or `taid`."""
    temperature: float = Field(default=1.0, gt=0)
    """Divides both models' logits in the divergence."""
    jsd_beta: float = Field(default=0.5, gt=0, lt=1)
    """The teacher's share of the mixture in `jsd`."""
    skew_alpha: float = Field(default=0.1, gt=0, lt=1)
    """The skew of `skew_kl` and `skew_reverse_kl`."""
    taid: Taid = Taid()
    top_k: int | None = Field(default=None, ge=1)
    """Train on the teacher's k likeliest tokens and the mass of the rest: an approximation, with a smaller cache."""
    on_policy: float = Field(default=0.0, ge=0, le=1)
    """Text only. The share of each update's examples whose reply the student draws itself."""
    on_policy_tokens: int = Field(default=256, ge=1)
    """The most tokens in such a reply."""
    unlikelihood: float = Field(default=0.0, ge=0)
    """The weight of a penalty on the tokens with which such a reply loops. With it, those replies are greedy."""
    hidden: float = Field(default=0.0, ge=0)
    """The weight of hidden-state matching."""
    hidden_layers: list[tuple[int, int]] = []
    """Pairs `[student layer, teacher layer]` to match; 0 is the embedding. Default: the final states.
    Where a model has several residual streams, their mean is matched."""
    focal: float = Field(default=0.0, ge=0)
    """Focal loss's gamma (usually 2); 0 is plain cross-entropy."""
    class_weights: ClassWeights = {}
    """Such as `{yes: 3}`: where a reply begins with that class, multiplies the cross-entropy of its tokens."""
    balance: float | None = Field(default=None, ge=0)
    """The weight of a mixture of experts' balance loss. Default: the model's own."""
    terms: dict[Text, Annotated[float, Field(ge=0)]] = {}
    """More loss terms by name, each with its weight, such as one of your own."""


class Train(Section):
    batch_size: int = Field(default=8, ge=1)
    """Examples per update, over all ranks."""
    micro_batch_size: int | None = Field(default=None, ge=1)
    """The most examples in one forward pass. It changes memory and speed; dropout aside, not the result."""
    micro_batch_tokens: int | None = Field(default=None, ge=1)
    """The most tokens in one forward pass. Default: what a GPU's memory holds; on a CPU, 512 of text."""
    epochs: float = Field(default=1.0, gt=0)
    """Passes over the data."""
    max_steps: int | None = Field(default=None, ge=1)
    """The number of updates. It takes the place of `epochs`."""
    seed: int = Field(default=0, ge=0)
    """Decides new weights, the order of the data and dropout."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass: less memory, about a third more time."""
    log_every: int = Field(default=1, ge=1)
    """Steps between training rows in `metrics.jsonl`."""
    eval_every: int | None = Field(default=None, ge=1)
    """Steps between validations. Default: at the end of each epoch."""
    save_every: int | None = Field(default=None, ge=1)
    """Steps between checkpoints. Default: every ten minutes."""
    keep: int = Field(default=2, ge=1)
    """How many of the newest checkpoints to keep."""
    keep_epochs: bool = False
    """Also save a checkpoint at the end of each epoch, and never remove those."""
    branch_from: Text | None = None
    """Another run's `checkpoints/step-N`. This run starts at that step, with its weights and optimizer state."""
    patience: int | None = Field(default=None, ge=1)
    """Stop after this many validations without a better score."""
    best_by: Text = "loss"
    """The validation metric that picks the best model, such as `loss`, `forward_kl` or `accuracy`."""


class Optim(Section):
    name: Text = "adamw"
    """The optimizer: `adamw`, or one that your own file adds."""
    lr: float | None = Field(default=None, ge=0)
    """The peak learning rate. Default: 1e-3 from random weights, 2e-4 with LoRA, else 5e-5."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """The learning rate after the warm-up."""
    warmup: float = Field(default=0.03, ge=0)
    """Warm-up steps or, below 1, their share of the run."""
    floor: float = Field(default=0.1, ge=0, le=1)
    """Where the cosine ends, as a share of `lr`. The linear schedule ends at 0."""
    weight_decay: float = Field(default=0.0, ge=0)
    """AdamW's weight decay, on matrices only."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """AdamW's betas."""
    clip: float = Field(default=1.0, ge=0)
    """The largest gradient norm; 0 for no clipping."""


class Cache(Section):
    enabled: Literal["auto"] | bool = "auto"
    """`false`: nothing is kept between epochs or runs. `true`: an entry that cannot be written is an error."""
    dir: Text | None = None
    """Default: `stillhouse` in `$XDG_CACHE_HOME` or `~/.cache`."""
    max_gb: float = Field(default=20.0, gt=0)
    """The most that the cache takes of the disk, over all runs. What has lain unused for longest makes room."""


class Recipe(Section):
    version: Literal[1] = 1
    """The recipe format."""
    output: Text | None = None
    """The run's folder."""
    model: Model
    teacher: Teacher | None = None
    teachers: list[WeightedTeacher] = []
    lora: Lora | None = None
    data: Data = Data()
    loss: Loss = Loss()
    train: Train = Train()
    optim: Optim = Optim()
    engine: Engine = Engine()
    cache: Cache = Cache()
    track: Track = Track()
    server: Server = Server()
    text: TextSection = TextSection()
    speech: Speech = Speech()
    vision: Vision = Vision()
    masked: Masked = Masked()
    head: Head = Head()

    @field_validator("teachers", mode="before")
    @classmethod
    def _numbered(cls, value: Any) -> Any:
        """For `teachers.0.name=...` on the command line."""
        is_numbered = isinstance(value, dict) and all(str(key).isdigit() for key in value)
        return [value[key] for key in sorted(value, key=int)] if is_numbered else value

    @property
    def all_teachers(self) -> dict[str, Teacher]:
        """By the key of each one's section."""
        listed: dict[str, Teacher] = {f"teachers.{number}": one for number, one in enumerate(self.teachers)}
        return {"teacher": self.teacher} if self.teacher else listed

    @model_validator(mode="after")
    def _check_teachers(self) -> Self:
        if self.teacher and self.teachers:
            raise ValueError("teacher and teachers are both set; move the one into the list")
        for number, one in enumerate(self.teachers):
            if one.url or one.prompt:
                raise ValueError(
                    f"teachers.{number}.{'url' if one.url else 'prompt'} is only for a single teacher; write this "
                    "one's answers with `stillhouse label`, and add them to data.train"
                )
            if unknown := [name for name in one.tasks if name not in self.data.tasks]:
                raise ValueError(f"teachers.{number}.tasks has '{unknown[0]}'; add that to data.tasks")
        if self.teachers and self.loss.top_k:
            raise ValueError("loss.top_k cannot mix several teachers; remove it")
        return self

    @model_validator(mode="after")
    def _check(self) -> Self:
        loss, plain = self.loss, Loss()
        distills = loss.distill != 0  # without a teacher, only the rows can say whether there is anything to distil
        if self.server.model_dump(exclude_defaults=True) and not (
            self.model.url or (self.teacher and self.teacher.url)
        ):
            raise ValueError("the server keys need a served model; set model.url")
        if not self.all_teachers:
            for key in ("hidden", "temperature", "on_policy"):
                if getattr(loss, key) not in (0, getattr(plain, key)):
                    raise ValueError(f"loss.{key} needs a teacher; set teacher.name")
        elif not distills and not loss.hidden and not loss.terms:
            raise ValueError("the teacher would teach nothing; raise loss.distill or loss.hidden, or remove it")
        if own := loss.terms.keys() & {"ce", "distill", "hidden", "balance", "unlikelihood"}:
            raise ValueError(f"loss.terms.{min(own)} has a key of its own; set loss.{min(own)}")
        if not (loss.ce or distills or loss.hidden or any(loss.terms.values())):
            raise ValueError("every loss weight is 0; raise loss.ce")
        if not loss.ce and (loss.class_weights or any(task.class_weights for task in self.data.tasks.values())):
            raise ValueError("class weights multiply cross-entropy, whose weight is 0; raise loss.ce")
        if loss.hidden_layers and not loss.hidden:
            raise ValueError("loss.hidden_layers needs a weight; set loss.hidden")
        for key, kinds in {"taid": ["taid"], "jsd_beta": ["jsd"], "skew_alpha": ["skew_kl", "skew_reverse_kl"]}.items():
            if getattr(loss, key) != getattr(plain, key) and loss.divergence not in kinds:
                raise ValueError(f"loss.{key} needs loss.divergence={' or '.join(kinds)}")
        if not distills and (loss.divergence, loss.temperature) != (plain.divergence, plain.temperature):
            raise ValueError("loss.divergence and loss.temperature do nothing at loss.distill=0; remove them")
        if not distills and (loss.top_k or loss.on_policy):
            raise ValueError("loss.top_k and loss.on_policy need the divergence; raise loss.distill")
        if loss.unlikelihood and not loss.on_policy:
            raise ValueError("loss.unlikelihood needs loss.on_policy")
        if loss.on_policy_tokens != plain.on_policy_tokens and not loss.on_policy:
            raise ValueError("loss.on_policy_tokens needs loss.on_policy")
        if loss.focal and not loss.ce:
            raise ValueError("loss.focal changes cross-entropy, whose weight is 0; raise loss.ce")
        if self.optim.floor != Optim().floor and self.optim.schedule != "cosine":
            raise ValueError("optim.floor needs optim.schedule=cosine")
        if self.data.mix_share != Data().mix_share and not self.data.mix:
            raise ValueError("data.mix_share needs data.mix")
        if loss.taid.start > loss.taid.end:
            raise ValueError("loss.taid.start must not be above loss.taid.end")
        if self.model.init == "random" and (self.lora or self.model.adapter):
            raise ValueError("LoRA on random weights would train nothing useful; remove lora or model.init=random")
        if self.optim.warmup > 1 and not self.optim.warmup.is_integer():
            raise ValueError("optim.warmup is a whole number of steps, or a share below 1")
        return self
