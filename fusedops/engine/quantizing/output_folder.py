"""Makes an output folder that appears whole or not at all."""

import contextlib
import glob
import os
import shutil
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yield a draft folder, which becomes `out` in one rename or vanishes on failure."""
    out = out.expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileExistsError(f"{out} exists and is not an empty folder: choose another --out")
    if out.is_mount() or out == Path.cwd():
        raise ValueError(f"{out} is in use and can't be replaced: set --out to a folder inside it")
    for leftover in sorted(out.parent.glob(f".{glob.escape(out.name)}.*.partial")):
        warnings.warn(
            f"{leftover} is left from another run: delete it, unless that one is still going",
            stacklevel=3,
        )
    new_parents = [parent for parent in out.parents if not parent.exists()]
    draft = out.with_name(f".{out.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        try:
            draft.mkdir(parents=True)
        except OSError as error:
            advice = ": set --out to a folder inside it" if out.exists() else ""
            raise OSError(
                f"{out} is first written beside its final place, and {out.parent} can't take a "
                f"new folder ({error.strerror}){advice}"
            ) from None
        file_mode = draft.stat().st_mode & 0o666  # what the umask allows
        if out.exists():
            _copy_permissions(out, draft)
        yield draft
        for path in filter(Path.is_file, draft.rglob("*")):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
            path.chmod(file_mode)  # safetensors makes its files for the owner alone
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        for parent in new_parents:
            with contextlib.suppress(OSError):  # something else has been put there
                parent.rmdir()
        raise
    try:
        draft.rename(out)  # refuses a folder that has been filled meanwhile
    except OSError as error:
        raise OSError(f"{out}: {error.strerror}. The finished model is in {draft}") from None


def _copy_permissions(source: Path, target: Path) -> None:
    """Copy the group, owner, mode and ACLs, before anything is written that they should guard."""
    status = source.stat()
    if hasattr(os, "chown"):
        with contextlib.suppress(PermissionError):  # only root may give a folder away
            os.chown(target, -1, status.st_gid)
            os.chown(target, status.st_uid, -1)
    shutil.copystat(source, target)
