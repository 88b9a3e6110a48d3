"""What is asked of each family. The expected values come from the model's own forward pass, one row at a time."""

from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from peft import PeftModel
from torch.nn.functional import cross_entropy, kl_div, mse_loss

import stillhouse
from stillhouse.config.loading import load_recipe
from stillhouse.teachers.model import TeacherModel
from stillhouse.training.build import resolve_run
from tests import tiny
from tests.families.tiny_models import KINDS, LAYERS, WIDTH, tiny_model

ROWS = [{"prompt": prompt, "completion": reply} for prompt, reply in (("a", "one"), ("abcde", "2"), ("xy", "three 3"))]


def assert_close(found, expected, tolerance=2e-4):
    expected = torch.as_tensor(expected).item()
    assert found == pytest.approx(expected, rel=tolerance, abs=1e-6), f"{found} is not {expected}"


def encoded(words=None):
    """Each row's ids [1, length], and the number of its reply's tokens."""
    words = words or tiny.tokenizer()
    for row in ROWS:
        prompt = f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n"
        prompt, reply = (words(text)["input_ids"] for text in (prompt, f"{row['completion']}<|im_end|>"))
        yield torch.tensor([prompt + reply]), len(reply)


def own_logits(model, words=None):
    rows = [model(input_ids=ids, use_cache=False).logits[0, -count - 1 : -1] for ids, count in encoded(words)]
    return torch.cat(rows).double()


def own_loss(model):
    return cross_entropy(own_logits(model), torch.cat([ids[0, -count:] for ids, count in encoded()]))


def own_kl(student, teacher, words=None):
    size = len(words or tiny.tokenizer())
    log_q, log_p = (own_logits(model, words)[:, :size].log_softmax(-1) for model in (student, teacher))
    return kl_div(log_q, log_p, reduction="batchmean", log_target=True).item()


def own_states(model, layer):
    """[positions, width]: the mean of the residual streams, if there are several."""
    states = []
    for ids, _ in encoded():
        state = model(input_ids=ids[:, :-1], use_cache=False, output_hidden_states=True).hidden_states[layer]
        if state.ndim == 4 and len(state) > 1:
            state = state.movedim(0, 2)
        states.append(state.reshape(ids.shape[1] - 1, -1, WIDTH).mean(1))
    return torch.cat(states)


def gradient_norm(model, loss):
    gradients = torch.autograd.grad(loss, [one for one in model.parameters() if one.requires_grad], allow_unused=True)
    return torch.cat([one.flatten() for one in gradients if one is not None]).double().norm()


class Causal:
    """Each step raises InputError where stillhouse refuses, and anything else where it is wrong."""

    kind = "causal"
    steps = ("train", "lora", "export", "distil", "hidden_layers", "shrink")
    words = None

    def __init__(self, family, folder):
        self.family, self.folder = family, Path(folder)
        self.name, self.model = self.saved(0)
        self.rows = self.write_rows()
        self.recipe = {"model.name": self.name, "data.train": self.rows, "data.validation_share": 0, "optim.lr": 0}
        self.recipe |= {"engine.device": "cpu", "cache.dir": str(self.folder / "cache"), "track.samples": 0}
        self.loss = self.own_loss(self.model)
        assert self.loss.isfinite()
        self.adapted = self.teacher = None

    def write_rows(self):
        return tiny.write_rows(self.folder / "rows.jsonl", ROWS)

    def saved(self, seed):
        name = tiny.save(self.folder / f"model{seed}", tiny_model(self.family, self.kind, seed), self.words)
        return name, self.load(name)

    def load(self, name):
        model, loading = KINDS[self.kind][0].from_pretrained(name, dtype=torch.float32, output_loading_info=True)
        assert not loading["missing_keys"], f"transformers misses {min(loading['missing_keys'])}"
        return model.eval()

    def own_loss(self, model):
        return own_loss(model)

    def run(self, name, **keys):
        result = tiny.run(self.recipe, self.folder / name, **keys)
        return result, tiny.metrics(result.output)

    def train(self):
        _, [row] = self.run("train", loss__balance=0)
        assert_close(row["loss"], self.loss)
        assert_close(row["grad_norm"], gradient_norm(self.model, self.loss))

    def lora(self):
        """With the model's own balance loss, and with gradient checkpointing where it has that."""
        keys = {"train.gradient_checkpointing": self.model.supports_gradient_checkpointing, "optim.lr": 1e-2}
        result, [row] = self.run("lora", lora__rank=2, data__validation=self.rows, **keys)
        assert_close(result.before["validation"]["loss"], self.loss)
        adapted = PeftModel.from_pretrained(self.load(self.name), result.model)
        loss = self.own_loss(adapted).item()
        assert_close(result.after["validation"]["loss"], loss)
        assert loss != self.loss.item() and row["grad_norm"] > 0, "nothing was learnt"
        self.adapted = result.model, loss
        stacked = [name for name, weight in self.model.named_parameters() if weight.ndim == 3 and "expert" in name]
        assert bool(stacked) <= bool(adapted.peft_config["default"].target_parameters)

    def export(self):
        """Of the adapter, merged. If that was refused, of the model."""
        name, loss = self.adapted or (self.name, self.loss)
        stillhouse.export(name, format="merged", output=self.folder / "merged", data=self.rows)
        assert_close(self.own_loss(self.load(self.folder / "merged")).item(), loss)

    @torch.no_grad()
    def own_kl(self, student, teacher):
        return own_kl(student, teacher)

    def distil(self):
        """The first epoch runs the teacher, and the second reads its cache."""
        name, teacher = self.teacher = self.saved(1)
        with patch.object(TeacherModel, "teach", autospec=True, side_effect=TeacherModel.teach) as teach:
            _, rows = self.run("distil", teacher__name=name, train__epochs=2)
        expected = self.own_kl(self.model, teacher)
        for row in rows:
            assert_close(row["distill"], expected)
        real = [call for call in teach.call_args_list if len(call.args) > 2]  # the start-up tests give no top-k
        assert sum(len(call.args[1].targets) for call in real) == rows[0]["tokens"]

    def hidden_layers(self):
        name, teacher = self.teacher or self.saved(1)
        pairs = [[0, 0], [1, 2], [LAYERS, LAYERS]]
        _, [row] = self.run("hidden", teacher__name=name, loss={"hidden": 1, "hidden_layers": pairs})
        with torch.no_grad():
            errors = [mse_loss(own_states(self.model, ours), own_states(teacher, theirs)) for ours, theirs in pairs]
        assert_close(row["hidden"], sum(errors) / len(pairs))

    def shrink(self):
        found = stillhouse.shrink(self.name, size=0.8, data=self.rows, tokens=64, output=self.folder / "small")
        small = self.load(self.folder / "small")
        sizes = small.num_parameters(), found["parameters"], self.model.num_parameters()
        assert sizes[0] == sizes[1] <= 0.82 * sizes[2], f"saved, reported and whole parameters: {sizes}"
        assert_close(found["forward_kl"], self.own_kl(small, self.model), 1e-2)


class Masked(Causal):
    """The masks are stillhouse's own draw. The model is shown the same, one row at a time and without padding."""

    kind = "masked"
    steps = ("train", "lora", "export", "distil", "shrink")

    def __init__(self, family, folder):
        words = tiny.tokenizer(template=None)
        words.mask_token, words.pad_token = "<|im_start|>", "<s>"
        self.words = words
        super().__init__(family, folder)

    def write_rows(self):
        texts = ["one and two and three", "four, five, six and seven, and then eight", "nine or ten or more"]
        return tiny.write_rows(self.folder / "rows.jsonl", [{"text": text} for text in texts])

    def masked_rows(self, epoch):
        task = resolve_run(load_recipe(self.recipe | {"data.train": None, "data.validation": self.rows})).task
        rows = list(task.encode(task.open(self.rows, "data.train", "train").records(), ""))
        return [task.collate([row], epoch) for row in rows]

    def own_logits(self, model, epoch=None):
        batches = self.masked_rows(epoch)
        rows = [model(input_ids=batch.inputs["input_ids"]).logits[0, batch.positions] for batch in batches]
        return torch.cat(rows).double(), torch.cat([batch.targets for batch in batches])

    def own_loss(self, model, epoch=None):
        return cross_entropy(*self.own_logits(model, epoch))

    @torch.no_grad()
    def own_kl(self, student, teacher, epoch=None):
        log_q, log_p = (self.own_logits(model, epoch)[0].log_softmax(-1) for model in (student, teacher))
        return kl_div(log_q, log_p, reduction="batchmean", log_target=True).item()

    def train(self):
        _, [row] = self.run("train", loss__balance=0)
        assert_close(row["loss"], loss := self.own_loss(self.model, epoch=0))
        assert_close(row["grad_norm"], gradient_norm(self.model, loss))

    def distil(self):
        name, teacher = self.saved(1)
        _, [row] = self.run("distil", teacher__name=name)
        assert_close(row["distill"], self.own_kl(self.model, teacher, epoch=0))


class VisionAsTeacher(Causal):
    """On text alone. With images, a family needs its processor: see tests/tasks/vision/test_families.py."""

    kind = "vision"
    steps = ("distil",)

    def distil(self):
        student = tiny.causal_lm()
        keys = {"model.name": tiny.save(self.folder / "student", student), "teacher.name": self.name}
        _, rows = self.run("distil", train__epochs=2, **keys)
        expected = self.own_kl(student, self.model)
        for row in rows:
            assert_close(row["distill"], expected)


CHECKS = {checks.kind: checks for checks in (Causal, Masked, VisionAsTeacher)}
