"""Finds a model's files, in a folder or on the Hub."""

import contextlib
import glob
import os
import warnings
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from fusedops.checkpoints.errors import one_line
from fusedops.checkpoints.folder import SINGLE_FILE, check_file_sizes, shard_names

# Never a pickle, and never code.
_SETTINGS_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


class ModelSource:
    """A model's folder. Weights are fetched last, so that an unusable model is refused early.

    `hub` holds options for huggingface_hub, such as its `token`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None = None,
        subfolder: str = "",
        **hub: Any,
    ) -> None:
        self.name, self._revision, self._hub = os.fspath(model), revision, hub
        self._root = Path(self.name).expanduser()
        self._is_on_hub = not self._root.is_dir()
        if self._root.is_file():
            raise NotADirectoryError(f"model {self.name} is a file, expected the folder it is in")
        self._subfolder = PurePosixPath(subfolder)
        if self._is_on_hub:
            # As in transformers, every file comes from the commit that config.json came from.
            config = self._subfolder / "config.json"
            with self._naming_hub_errors():
                path = hf_hub_download(self.name, str(config), revision=revision, **hub)
            self._root = Path(path).parents[len(config.parts) - 1]
            self._download(_SETTINGS_FILES)
        elif revision is not None:
            warnings.warn(f"{self.name} is a folder, so revision has no effect", stacklevel=5)
        self.folder = self._root / subfolder
        check_file_sizes(self.folder)

    def fetch_weights(self) -> Path:
        if self._is_on_hub:
            self._download([SINGLE_FILE, *map(glob.escape, shard_names(self.folder))])
        return self.folder

    def _download(self, patterns: list[str]) -> None:
        patterns = [str(self._subfolder / pattern) for pattern in patterns]
        with self._naming_hub_errors():
            snapshot_download(
                self.name, revision=self._root.name, allow_patterns=patterns, **self._hub
            )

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
