"""Finds a model's files, in a folder or on the Hub."""

import contextlib
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from fusedops.checkpoints.errors import blame, one_line

# Never a pickle, and never code.
_SETTINGS_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_WEIGHT_FILES = "model*.safetensors"


class ModelSource:
    """A model's folder. Weights are fetched last, so that an unusable model is refused early."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name, self._revision = os.fspath(model), revision
        self.folder = Path(self.name).expanduser()
        self._is_on_hub = not self.folder.is_dir()
        if self.folder.is_file():
            raise NotADirectoryError(f"model {self.name} is a file, expected the folder it is in")
        if self._is_on_hub:
            # As in transformers, every file comes from the commit that config.json came from.
            with self._naming_hub_errors():
                path = huggingface_hub.hf_hub_download(self.name, "config.json", revision=revision)
            self.folder = Path(path).parent
            self._download(_SETTINGS_FILES)
        elif revision is not None:
            warnings.warn(f"{self.name} is a folder, so revision has no effect", stacklevel=5)

    def fetch_weights(self) -> Path:
        if self._is_on_hub:
            self._download([_WEIGHT_FILES])
        return self.folder

    def _download(self, patterns: list[str]) -> None:
        commit = self.folder.name
        with self._naming_hub_errors():
            huggingface_hub.snapshot_download(self.name, revision=commit, allow_patterns=patterns)

    @contextlib.contextmanager
    def _naming_hub_errors(self) -> Iterator[None]:
        try:
            yield
        except GatedRepoError as error:
            raise PermissionError(
                f"model {self.name} is gated: accept its terms on the Hub, and run `hf auth login`"
            ) from error
        except RevisionNotFoundError as error:
            raise FileNotFoundError(
                f"model {self.name} has no revision {self._revision!r} on the Hub"
            ) from error
        except RemoteEntryNotFoundError as error:
            raise FileNotFoundError(
                f"model {self.name} has no config.json on the Hub: is it an adapter, or GGUF?"
            ) from error
        except (HFValidationError, RepositoryNotFoundError) as error:
            raise FileNotFoundError(
                f"model {self.name} not found: it is neither a folder nor a Hub model open to you"
            ) from error
        except (LocalEntryNotFoundError, OSError) as error:
            wanted = f"revision {self._revision!r}" if self._revision else "it"
            raise FileNotFoundError(
                f"model {self.name} not found: it is not a folder, and the Hub did not supply "
                f"{wanted} ({one_line(error.__cause__ or error)})"
            ) from error


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}")
    with blame(f"{path} is not valid JSON"):
        settings = json.loads(path.read_bytes())
    if not isinstance(settings, dict):
        raise ValueError(f"{path} holds a {type(settings).__name__}, expected a JSON object")
    return settings
