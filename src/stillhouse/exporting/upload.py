"""Sends an export to a model repository on the hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from stillhouse.errors import InputError, first_line
from stillhouse.models.hub import hub_remedy

LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN, with a token that may write."


class Upload:
    """A new repository is private. In an existing one, the export is a new commit, and other files stay."""

    def __init__(self, repository: str) -> None:
        """Checks the name and the login, before any work is done."""
        self.repository, self.api = repository, HfApi()
        try:
            validate_repo_id(repository)
        except HFValidationError as error:
            raise InputError(f"--upload: {first_line(error)} Write it as owner/name.") from None
        with _explained(LOG_IN):
            self.api.whoami()

    def send(self, folder: Path) -> str:
        """Returns the repository's address."""
        with _explained(f"The export is whole, in {folder}. To try again: hf upload {self.repository} {folder}"):
            address = self.api.create_repo(self.repository, private=True, exist_ok=True)
            self.api.upload_folder(repo_id=address.repo_id, folder_path=folder, commit_message="Export")
        return str(address)


@contextmanager
def _explained(remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (isinstance(error, OSError) or hub_remedy(error)):
            raise
        raise InputError(f"--upload: {first_line(error)}\n{remedy}") from error
