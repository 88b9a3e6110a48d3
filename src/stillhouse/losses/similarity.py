"""Losses on the cosine similarities of embeddings. A batch has a row for each text, with its role in `roles`.

Each comes in two forms: against the data, and against the teacher's similarities.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from stillhouse.batch import Batch, Role
from stillhouse.losses.terms import LossTerm, StudentOutput

SCALE = 20.0  # of the cosines in the contrastive loss, as in sentence-transformers


def _student_vectors(student: StudentOutput) -> Tensor:
    return normalize(student.hidden.float(), dim=-1)


def _teacher_vectors(student: StudentOutput) -> Tensor:
    assert student.teacher
    return normalize(student.teacher.states[0].float(), dim=-1)


def _with_next(vectors: Tensor) -> Tensor:
    """[rows] each text's cosine with the one after it."""
    return (vectors * vectors.roll(-1, 0)).sum(-1)


class Cosine(LossTerm, name="cosine"):
    """The squared error between a pair's cosine and its score, scaled to 0..1 (Reimers and Gurevych 2019)."""

    head = "embed"

    def count(self, batch: Batch) -> int:
        return int((batch.extra("roles") == Role.SCORED).sum())

    def wanted(self, student: StudentOutput) -> Tensor:
        return student.batch.targets

    def forward(self, student: StudentOutput) -> Tensor:
        errors = _with_next(_student_vectors(student)) - self.wanted(student)
        return errors.square() * (student.batch.extra("roles") == Role.SCORED)


class CosineFromTeacher(Cosine, name="cosine_distill"):
    def wanted(self, student: StudentOutput) -> Tensor:
        return _with_next(_teacher_vectors(student))


@dataclass
class Texts:
    """Each is [texts, ...]. A query is followed by its passage. Equal texts have equal keys."""

    vectors: Tensor
    teacher_vectors: Tensor
    roles: Tensor
    keys: Tensor
    weights: Tensor


class Contrastive(LossTerm, name="contrastive"):
    """InfoNCE (van den Oord et al. 2018): each query picks its passage among all the passages of the update.

    A micro-batch computes the whole update's loss, with the other micro-batches' vectors as constants. The gradients
    of all then add up to that of one large batch (Gao et al. 2021).
    """

    head = "embed"

    def count(self, batch: Batch) -> int:
        return int((batch.extra("roles") == Role.QUERY).sum())

    def texts(self, student: StudentOutput) -> Texts:
        vectors, batch = _student_vectors(student), student.batch
        teacher_vectors = _teacher_vectors(student) if student.teacher else vectors[:, :0]
        return Texts(vectors, teacher_vectors, batch.extra("roles"), batch.extra("keys"), batch.weights)

    def collect(self, student: StudentOutput) -> dict[str, Tensor]:
        return {name: values.cpu() for name, values in vars(self.texts(student)).items()}

    def forward(self, student: StudentOutput) -> Tensor:
        own, device = self.texts(student), student.hidden.device
        name = next(name for name, kind in self.named.items() if kind is type(self))
        parts = [*student.collected.get(name, [vars(own)])]
        place = student.place if name in student.collected else 0
        parts[place] = vars(own)
        texts = Texts(**{field: torch.cat([part[field].to(device) for part in parts]) for field in vars(own)})

        queries, passages = ((texts.roles == role).nonzero()[:, 0] for role in (Role.QUERY, Role.PASSAGE))
        with torch.autocast(device.type, enabled=False):
            values = self.values(texts, queries, passages) * texts.weights[queries]
        first = sum(len(part["roles"]) for part in parts[:place])
        mine = (queries >= first) & (queries < first + len(own.roles))
        return values[mine].sum() + (values[~mine] - values[~mine].detach()).sum()  # the others: gradient only

    def values(self, texts: Texts, queries: Tensor, passages: Tensor) -> Tensor:
        """[queries]. A copy of a query's passage, or another passage of the same query, is no negative."""
        logits = SCALE * texts.vectors[queries] @ texts.vectors[passages].T
        is_own = passages == queries[:, None] + 1
        same_query = texts.keys[queries, None] == texts.keys[queries]
        is_answer = texts.keys[queries + 1, None] == texts.keys[passages]
        is_relevant = same_query.float() @ is_answer.float() > 0
        return -logits.masked_fill(is_relevant & ~is_own, -torch.inf).log_softmax(-1)[is_own]


class ContrastiveFromTeacher(Contrastive, name="contrastive_distill"):
    """T^2 times the forward KL between the two models' choices among those passages."""

    def values(self, texts: Texts, queries: Tensor, passages: Tensor) -> Tensor:
        temperature = self.settings.temperature
        log_q, log_p = (
            (SCALE / temperature * vectors[queries] @ vectors[passages].T).log_softmax(-1)
            for vectors in (texts.vectors, texts.teacher_vectors)
        )
        return temperature**2 * (log_p.exp() * (log_p - log_q)).sum(-1)
