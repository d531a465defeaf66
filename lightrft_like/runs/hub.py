"""Uploading an export to the Hugging Face Hub, or to the server that HF_ENDPOINT names."""

from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import HFValidationError, HTTPError
from huggingface_hub.utils import validate_repo_id

from lightrft_like.errors import UserError, first_line
from lightrft_like.runs.results import MANIFEST


def check_repo_id(repo_id: str) -> None:
    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise UserError(f"--push-to-hub: {first_line(error)}") from None


def push_folder(folder: Path, repo_id: str) -> str:
    """A new repository is private, and one that exists keeps its visibility. Returns its address."""
    api = HfApi()
    try:
        repository = api.create_repo(repo_id, private=True, exist_ok=True)
        api.upload_folder(
            repo_id=repository.repo_id,  # with the user's namespace, if none was given
            folder_path=folder,
            ignore_patterns=MANIFEST,
            commit_message="Upload a model trained with lightrft-like",
        )
    except (HTTPError, OSError, RuntimeError, ValueError) as error:
        raise UserError(
            f"--push-to-hub: the upload failed ({first_line(error)}). The export in '{folder}' is whole. Check the "
            "name and your login (`hf auth login`), and then send that folder with `hf upload --private`."
        ) from None
    return str(repository)
