"""A teacher that is no model, from outside the package. Once this file is imported, `teacher.name=smoothing` works."""

from torch.nn.functional import one_hot

from stillhouse.models.vocabulary import identity_match
from stillhouse.teachers import Teacher, TeacherOutput


class Smoothing(Teacher):
    """Label smoothing: 0.9 on the data's own token, and the rest spread evenly."""

    def __init__(self, task):
        super().__init__(task)
        self.vocabulary = task.student.config.vocab_size
        self.match = identity_match(self.vocabulary)

    @classmethod
    def accepts(cls, recipe):
        return recipe.teacher is not None and recipe.teacher.name == "smoothing"

    def __call__(self, batch, training):
        return TeacherOutput((0.9 * one_hot(batch.targets, self.vocabulary) + 0.1 / self.vocabulary).log())
