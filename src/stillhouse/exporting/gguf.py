"""GGUF, for llama.cpp and Ollama: the weights, the tokenizer and the chat template are each compared."""

import json
import logging
import math
import shutil
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import torch
from jinja2 import TemplateError
from transformers import AutoTokenizer

from stillhouse.data.records import UnusableRow
from stillhouse.errors import InputError, first_line
from stillhouse.exporting.comparison import Mismatch, Output, megabytes, require_same, trained_output
from stillhouse.exporting.llama_cpp import Ask, LlamaCpp
from stillhouse.exporting.merged import Merged
from stillhouse.exporting.modelfile import modelfile
from stillhouse.exporting.samples import TEXTS, Samples, run_of
from stillhouse.models.files import optional_file
from stillhouse.models.loading import explained
from stillhouse.models.vocabulary import PRUNED_FROM
from stillhouse.tasks import Task
from stillhouse.tasks.text.generation import generate, positions
from stillhouse.tasks.text.questions import put_first
from stillhouse.tasks.text.scoring import whole_replies
from stillhouse.tasks.text.task import Text

log = logging.getLogger(__name__)

RUNTIME, FILE = "llama.cpp", "model.gguf"
NEW_TOKENS, LONGEST_PROMPT, DOCUMENT_PROMPT = 32, 512, 32
LIKELIEST = 64  # tokens whose probabilities are compared, for the KL; all others count as one
CHATS = (("user",), ("system", "user"), ("user", "assistant", "user"))


class Gguf(Merged):
    name = "gguf"
    quantizations = ("f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_0", "q4_k_m", "q4_k_s", "q4_0", "q3_k_m", "q2_k")
    modality_name = "text"
    converts = True

    def __init__(self, task: Task, samples: Samples, quantize: str | None) -> None:
        self.programs = LlamaCpp.find(bool(quantize))
        super().__init__(task, samples, quantize)
        self.source, self.tokenizer = task.student, task.tokenizer
        self.chat = bool(self.tokenizer.chat_template)
        self.pruned_from: str | None = getattr(self.source.config, PRUNED_FROM, None)
        if self.pruned_from:
            with explained(f"{PRUNED_FROM} in config.json", f"the whole tokenizer, that of {self.pruned_from}"):
                self.whole_tokenizer = AutoTokenizer.from_pretrained(self.pruned_from, trust_remote_code=False)
        longest = min(LONGEST_PROMPT, positions(self.source.config) - 1)
        prompts = [self._ids(self._render([_message("user", text)]) if self.chat else text) for text in TEXTS]
        for example in self.examples:
            replies = whole_replies(example, (), 2**31)
            start = replies[-1].start if replies else min(DOCUMENT_PROMPT, len(example.tokens) // 2)
            prompts.append(example.tokens[:start].tolist())
        self.prompts = [prompt for prompt in prompts if 0 < len(prompt) <= longest]
        if not self.prompts:
            raise InputError(f"No sample has a prompt of at most {longest} tokens. Name shorter ones with --data.")

    def observe(self, model: Any) -> None:
        self.stops = cast(Text, self.task).stops(model, self.chat)
        self.trained, self.likeliest = [], []
        for prompt, reply in zip(self.prompts, generate(model, self.prompts, self.stops, NEW_TOKENS), strict=True):
            ids = torch.tensor([prompt + reply.tokens[:-1]])
            logits = model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 :]
            self.trained.append(trained_output(self.tokenizer.decode(reply.content), reply.tokens, logits))
            best = logits.softmax(-1).topk(min(LIKELIEST, logits.shape[1]))
            rows = zip(best.indices.tolist(), best.values.tolist(), strict=True)
            self.likeliest.append([dict(zip(*row, strict=True)) for row in rows])

    def finish(self, stage: Path, folder: Path, metrics: dict[str, Any]) -> dict[str, Any]:
        file = stage / FILE if self.quantize else folder / FILE
        start = self._prepare(stage)
        log.info("Converting to GGUF")
        source = Path(self.source.adapter or self.source.base)
        whole = stage / "whole" if self.pruned_from else None
        if whole:
            self.whole_tokenizer.save_pretrained(whole)
        self.programs.convert(stage, file, source.parent.name if source.name == "model" else source.name, whole)
        context = max(map(len, self.prompts)) + NEW_TOKENS + 8
        with self.programs.serving(file, context) as ask:
            self._compare_tokens(ask)
            metrics = {"runtime": RUNTIME} | require_same(RUNTIME, self.trained, self._outputs(ask))
        metrics["megabytes"] = megabytes(file)
        if self.quantize:
            log.info("Quantising to %s", self.quantize)
            self.programs.quantize(file, folder / FILE, self.quantize)
            with self.programs.serving(folder / FILE, context) as ask:
                metrics["quantized"] = {"megabytes": megabytes(folder / FILE)} | self._effect(ask)
        stop = self.tokenizer.convert_ids_to_tokens(self.stops[0])
        (folder / "Modelfile").write_text(modelfile(FILE, self._prompted if self.chat else None, start, stop), "utf-8")
        return metrics

    def _prompted(self, chat: list[dict[str, str]]) -> str:
        """With the prompt of the model's task, so that Ollama's users need not type it."""
        data, chat = self.task.recipe.data, [dict(message) for message in chat]
        if (task := data.tasks.get(data.task or "")) and task.prompt:
            put_first(chat, task.prompt)
        return self._render(chat)

    def _prepare(self, stage: Path) -> str:
        """Adds what the converter reads and transformers no longer saves. Returns the start token that is added."""
        run = run_of(self.source.base)
        names = (self.source.adapter, self.source.base, run.model.name if run else None, self.pruned_from)
        for name in filter(None, names):
            if not (stage / "tokenizer.model").exists() and (pieces := _sentencepiece(name)):
                shutil.copyfile(pieces, stage / "tokenizer.model")
                if self.pruned_from:
                    _keep_pieces(stage / "tokenizer.model", self.tokenizer.get_vocab())
        # llama.cpp adds a start token, and SentencePiece's space, always or never. In training the template decides.
        ids = self._ids(text := self._render([_message("user", "a")]) if self.chat else "a")
        starts = ids[0] == self.tokenizer.bos_token_id == self.tokenizer("a")["input_ids"][0]
        spaces = "".join(self.tokenizer.convert_ids_to_tokens(ids)).count("▁") > text.count(" ") + text.count("▁")
        settings = json.loads((stage / "tokenizer_config.json").read_bytes())
        added = {
            number: {"content": token.content, "special": token.special, "normalized": token.normalized}
            for number, token in self.tokenizer.added_tokens_decoder.items()
        }
        settings |= {"add_bos_token": starts, "add_eos_token": False, "added_tokens_decoder": added}
        settings |= {"add_prefix_space": spaces} if (stage / "tokenizer.model").exists() else {}
        (stage / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")
        return self.tokenizer.bos_token if starts else ""

    def _compare_tokens(self, ask: Ask) -> None:
        def require(what: str, ours: list[int], text: str) -> None:
            theirs = ask("/tokenize", content=text, add_special=True, parse_special=True)["tokens"]
            if theirs != ours:
                place = next(n for n, pair in enumerate(zip([*ours, -1], [*theirs, -2])) if pair[0] != pair[1])  # noqa: B905
                near = [
                    self.tokenizer.convert_ids_to_tokens(ids[max(0, place - 3) : place + 5]) for ids in (theirs, ours)
                ]
                raise Mismatch(RUNTIME, f"from token {place} on, its {what} gives\n  {near[0]}\nand not\n  {near[1]}")

        texts = [self.tokenizer.decode(prompt, skip_special_tokens=True) for prompt in self.prompts]
        if not self.chat:
            for text in texts:
                require("tokenizer", self._ids(text), text)
        else:
            chats = [list(map(_message, roles, TEXTS)) for roles in CHATS]
            for chat in chats + [[_message("user", text.strip())] for text in texts]:
                with suppress(UnusableRow):  # some templates have no system role
                    ours = self._ids(self._render(chat))
                    require("chat template or tokenizer", ours, ask("/apply-template", messages=chat)["prompt"])

    def _next(self, ask: Ask, ids: list[int]) -> dict[int, float]:
        """The log-probabilities of the likeliest next tokens, best first.

        They are read before sampling, which is made to end the text: the server fails on text that is not UTF-8.
        """
        options = {"n_predict": 1, "n_probs": LIKELIEST, "cache_prompt": True, "temperature": 0}
        answer = ask("/completion", prompt=ids, logit_bias=[[self.stops[0], 1e4]], **options)
        found = {one["id"]: one["logprob"] for one in answer["completion_probabilities"][0]["top_logprobs"]}
        if None in found.values():
            raise Mismatch(RUNTIME, "its logits are not finite.")
        if answer["stop_type"] != "eos":
            stop = self.tokenizer.convert_ids_to_tokens(self.stops[0])
            raise Mismatch(RUNTIME, f"it does not stop at {stop}. Make that the tokenizer's eos_token.")
        return found

    def _outputs(self, ask: Ask) -> list[Output]:
        outputs = []
        for prompt in self.prompts:
            most, tokens, scores = min(NEW_TOKENS, positions(self.source.config) - len(prompt)), list[int](), []
            while len(tokens) < most and not set(tokens[-1:]) & set(self.stops):
                token, score = next(iter(self._next(ask, prompt + tokens).items()))
                tokens.append(token)
                scores.append(score)
            outputs.append(Output(self.tokenizer.decode([n for n in tokens if n not in self.stops]), tokens, scores))
        return outputs

    def _effect(self, ask: Ask) -> dict[str, float]:
        """Along the trained model's own outputs, so that one other token does not make all later ones differ."""
        agreed, divergences, same = [], [], 0
        for prompt, output, rows in zip(self.prompts, self.trained, self.likeliest, strict=True):
            for place, ours in enumerate(rows):
                theirs = self._next(ask, prompt + output.tokens[:place])
                agreed.append(next(iter(theirs)) == output.tokens[place])
                pairs = [(ours[token], math.exp(theirs[token])) for token in ours.keys() & theirs.keys()]
                pairs.append((1 - sum(p for p, _ in pairs), 1 - sum(q for _, q in pairs)))
                divergences.append(sum(p * math.log(p / max(q, 1e-7)) for p, q in pairs if p > 1e-7))
            same += all(agreed[-len(rows) :])
        return {"identical": same, "agreement": fmean(agreed), "kl": max(0.0, fmean(divergences))}

    def _render(self, chat: list[dict[str, str]]) -> str:
        """With today's date where the template writes one, as llama.cpp has it."""
        try:
            return self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        except TemplateError as error:
            raise UnusableRow(first_line(error)) from None

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=not self.chat)["input_ids"]


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _sentencepiece(name: str) -> Path | None:
    try:
        return optional_file(name, "tokenizer.model")
    except (OSError, ValueError):  # the model that a run began from may be gone
        return None


def _keep_pieces(file: Path, vocabulary: dict[str, int]) -> None:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model = ModelProto.FromString(file.read_bytes())
    kept = [piece for piece in model.pieces if piece.piece in vocabulary]
    model.ClearField("pieces")
    model.pieces.extend(kept)
    file.write_bytes(model.SerializeToString())
