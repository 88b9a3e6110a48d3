"""Teachers: a batch goes in, and a `TeacherOutput` comes out. See `base.py`; the teacher's cache is `cached.py`.

Every file here is imported, so a new teacher needs no other edit.
"""

from importlib import import_module
from pkgutil import iter_modules

from stillhouse.teachers.base import Teacher, TeacherOutput

__all__ = ["Teacher", "TeacherOutput"]

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
