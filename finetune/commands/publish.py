"""Upload a model and its card to the Hugging Face Hub."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi

from bimim.errors import UserError
from bimim.models.serialization import CARD_FILE, CONFIG_FILE, WEIGHTS_FILE, load_model, read_config, render_model_card
from bimim.options import parse
from bimim.pretrained.loading import HUB_ERRORS, resolve_model_directory


@dataclass(kw_only=True)
class PublishOptions:
    """Uploads config.json, model.safetensors and README.md of MODEL to REPOSITORY, and no other file of a run."""

    model: str = ""
    repository: str = ""
    public: bool = False
    """Make a new repository public instead of private."""


def main(arguments: Sequence[str]) -> None:
    options = parse(PublishOptions, arguments, "publish", positional=["model", "repository"])
    directory, api = resolve_model_directory(options.model), HfApi()
    model = load_model(directory)  # a model that fails to load is not published
    files: dict[str, Path | bytes] = {name: directory / name for name in (CONFIG_FILE, WEIGHTS_FILE, CARD_FILE)}
    if not (directory / CARD_FILE).is_file():
        files[CARD_FILE] = render_model_card(read_config(directory), model).encode()
    try:
        repository = api.create_repo(options.repository, private=not options.public, exist_ok=True).repo_id
        operations = [CommitOperationAdd(name, content) for name, content in files.items()]
        commit = api.create_commit(repository, operations, commit_message="Upload the model")
    except HUB_ERRORS as error:
        raise UserError(
            f"Could not publish to {options.repository}: {str(error).strip().splitlines()[0]} "
            "Check the name, and log in with `hf auth login`."
        ) from None
    print(f'Published. Load it with bimim.from_pretrained("{repository}@{commit.oid}").')
