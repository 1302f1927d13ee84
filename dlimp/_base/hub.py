"""Datasets at `hf://`, through huggingface_hub, which keeps the files and knows the tokens.

Readers get a view: a local folder with links to just the files that were asked for. So what a
reader finds never depends on what else happens to be in the Hub's cache.
"""

import contextlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

from dlimp._base import storage
from dlimp._base.extras import require
from dlimp._base.notices import warn_once
from dlimp._base.wording import in_bytes, one_line

FOLDER = "hub"
ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_URL = re.compile(rf"hf://datasets/({ID.pattern})(?:@(refs/\w+/[\w.-]+|[^/]+))?((?:/.+)?)")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_VIEW = re.compile(rf"(.*/{FOLDER}/({_COMMIT.pattern})/[0-9a-f]{{16}})/({ID.pattern})((?:/.+)?)")
_CONTENTS = "contents.json"
# LeRobot reads the tag of its version, and not `main`.
_TAGS = ("v3.0", "v2.1", "v2.0")
_FILES_AT_ONCE, _TRIES, _LONGEST_WAIT, _TIMEOUT = 8, 4, 300, 20
# By path in the repository, each file's size and the name of its contents in the Hub's cache.
Listing = Mapping[str, tuple[int, str]]


@dataclass(frozen=True)
class Location:
    repo: str
    revision: str | None
    # Empty, or with a slash at its start.
    folder: str

    @staticmethod
    def of(url: str) -> "Location":
        match = _URL.fullmatch(url.rstrip("/"))
        if not match or ".." in match[3].split("/"):
            raise ValueError(f"{url} must be like hf://datasets/OWNER/NAME[@REVISION][/FOLDER].")
        return Location(match[1], match[2] and unquote(match[2]), match[3])

    @staticmethod
    def behind(path: str) -> "Location | None":
        """For a path in a view."""
        match = _VIEW.fullmatch(path)
        return match and Location(match[3], match[2], match[4])

    def __str__(self) -> str:
        return f"hf://datasets/{self.repo}{f'@{self.revision}' * bool(self.revision)}{self.folder}"

    def pinned(self) -> "Location":
        """With a commit. If the Hub cannot be reached, that is the one that it named last."""
        if _COMMIT.fullmatch(self.revision or ""):
            return self
        note = _note("revisions", [self.repo, self.revision])
        try:
            commit = self._asked(self._commit)
        except ConnectionError as error:
            if not os.path.exists(note):
                raise
            commit = storage.read_json(note)
            if not _library().constants.HF_HUB_OFFLINE:
                warn_once(f"Going on with commit {commit} from the cache. {error}")
        else:
            _keep(note, commit)
        return replace(self, revision=commit)

    def listing(self) -> Listing:
        """The files of a pinned location, which may be a file or end in a glob."""

        def listed(api: Any) -> Listing:
            entries = api.list_repo_tree(self.repo, recursive=True, **self._keywords)
            files = [entry for entry in entries if hasattr(entry, "size")]
            if any(part in ("", ".", "..") for one in files for part in one.path.split("/")):
                raise ValueError(f"{self} lists a file outside itself, so it is not read.")
            return {f.path: (f.size, f.lfs.sha256 if f.lfs else f.blob_id) for f in files}

        whole = self.remembered("listing", lambda: self._asked(listed))
        start = f"{re.split(r'/[^/]*[*?]', self.folder)[0]}/"
        if found := {name: one for name, one in whole.items() if f"/{name}/".startswith(start)}:
            return found
        top = sorted({name.partition("/")[0] for name in whole})
        raise FileNotFoundError(f"There is no {self}. That repository holds {top[:20]}.")

    def remembered(self, question: Any, answer: Callable[[], Any]) -> Any:
        """A commit never changes, so what was learned of one holds for good."""
        note = _note(str(self.revision), [self.repo, question])
        with contextlib.suppress(OSError, ValueError):
            return storage.read_json(note)
        _keep(note, found := answer())
        return found

    def view(self, names: Collection[str], empty: Collection[str] = ()) -> str:
        """Its path in a view of these files. Those in `empty` are there only to be counted."""
        if strange := {*names, *empty} - replace(self, folder="").listing().keys():
            raise FileNotFoundError(f"{self} has no file {min(strange)!r}. Build the table again.")
        paths, contents = self._fetched(names), [sorted(names), sorted(empty)]
        digest = storage.digest_of([self.repo, contents, _library().constants.HF_HUB_CACHE])
        root = os.path.join(storage.cache_folder(), FOLDER, str(self.revision), digest)
        if not os.path.exists(root):
            os.makedirs(os.path.dirname(root), exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".", dir=os.path.dirname(root)) as scratch:
                _keep(f"{scratch}/new/{_CONTENTS}", contents)
                lay_out(f"{scratch}/new/{self.repo}", paths, empty)
                # Another rank may have been quicker.
                with contextlib.suppress(OSError):
                    os.rename(f"{scratch}/new", root)
        return f"{root}/{self.repo}{self.folder}"

    @property
    def _keywords(self) -> dict[str, Any]:
        return {"revision": self.revision, "repo_type": "dataset"}

    def _commit(self, api: Any) -> str:
        def commit(revision: str | None) -> str:
            return str(api.dataset_info(self.repo, revision=revision, timeout=_TIMEOUT).sha)

        # This one comes first, since it alone gives up on a network that does not answer.
        found = commit(self.revision)
        if self.revision:
            return found
        refs = api.list_repo_refs(self.repo, repo_type="dataset")
        names = {ref.name for ref in (*refs.tags, *refs.branches)}
        return next((commit(tag) for tag in _TAGS if tag in names), found)

    def _fetched(self, names: Collection[str]) -> dict[str, str]:
        """The path of each in the Hub's cache."""
        from tqdm.auto import tqdm

        cache, listing = _library().constants.HF_HUB_CACHE, replace(self, folder="").listing()
        own = os.path.join(cache, f"datasets--{self.repo.replace('/', '--')}")
        paths = {name: f"{own}/snapshots/{self.revision}/{name}" for name in names}
        absent = [name for name in names if storage.size(paths[name]) != listing[name][0]]
        if not absent:
            return paths
        blobs = {blob: size for size, blob in map(listing.__getitem__, absent)}
        needed = sum(
            size for blob, size in blobs.items() if not os.path.exists(f"{own}/blobs/{blob}")
        )
        os.makedirs(cache, exist_ok=True)
        if needed > (free := shutil.disk_usage(cache).free):
            raise OSError(
                f"{self} needs {in_bytes(needed)} in {cache}, where {in_bytes(free)} is free. Ask "
                "for fewer episodes= or keys=, or set HF_HUB_CACHE to a folder on a larger disk."
            )
        bar = tqdm(None, f"Fetching {self.repo}", needed, unit="B", unit_scale=True, delay=1)

        class Part(tqdm):
            def __init__(self, *_: Any, **__: Any) -> None:
                super().__init__(disable=True)

            def update(self, n: Any = 1) -> None:
                bar.update(n)

        def fetch(name: str) -> None:
            options = {"tqdm_class": Part, "force_download": os.path.exists(paths[name])}
            self._asked(lambda a: a.hf_hub_download(self.repo, name, **self._keywords, **options))
            if storage.size(paths[name]) != listing[name][0]:
                raise ConnectionError(f"{name} of {self} came cut short. Try again.")

        with bar, contextlib.ExitStack() as stack:
            stack.callback(
                (pool := ThreadPoolExecutor(_FILES_AT_ONCE)).shutdown, cancel_futures=True
            )
            list(pool.map(fetch, absent))
        return paths

    def _asked(self, ask: Callable[[Any], Any], tries: int = _TRIES) -> Any:
        """Waits out a rate limit, and puts the fix into any other error."""
        library = _library()
        try:
            return ask(library.HfApi())
        except Exception as error:
            if not _is_of_the_hub(cause := error.__cause__ or error) and not _is_of_the_hub(error):
                raise
            replies = (getattr(one, "response", None) for one in (error, cause))
            reply: Any = next((one for one in replies if one is not None), None)
            status, wait = (
                (reply.status_code, reply.headers.get("Retry-After", "")) if reply else (0, "")
            )
            if status != 429 or tries == 1:
                raise self._explained(error, status) from None
        warn_once(f"The Hub limits how fast {self.repo} is fetched, so this will take longer.")
        time.sleep(min(int(wait) if wait.isdecimal() else _TIMEOUT, _LONGEST_WAIT))
        return self._asked(ask, tries - 1)

    def _explained(self, error: Exception, status: int) -> Exception:
        errors, login = _library().errors, "log in with `hf auth login`"
        if isinstance(error, errors.GatedRepoError):
            return PermissionError(f"{self} is gated. Ask for access on its page, and {login}.")
        if isinstance(error, errors.RevisionNotFoundError):
            return FileNotFoundError(f"{self}: there is no such branch, tag or commit.")
        if isinstance(error, errors.RepositoryNotFoundError):
            return FileNotFoundError(
                f"There is no {self}. Check its name. If it is private, {login}."
            )
        if status in (401, 403):
            return PermissionError(
                f"The Hub refuses {self}. With a token that may read it, {login}."
            )
        if status == 429:
            return ConnectionError(f"The Hub's rate limit holds up {self}. Try later, or {login}.")
        # A signed address grants access, so it is left out.
        cause = re.sub(r"\?\S+", "", one_line(error)).rstrip(".")
        return ConnectionError(
            f"{self} cannot be fetched: {cause}. Check the connection and HF_HUB_OFFLINE, and try "
            "again. What has arrived is kept."
        )


def is_url(path: Any) -> bool:
    return isinstance(path, str) and path.startswith(storage.HUB)


def urls_of(paths: Iterable[str]) -> list[str]:
    """With their commits, the repositories that any of these local paths are from."""
    return sorted({str(replace(at, folder="")) for at in map(Location.behind, paths) if at})


def views_of(paths: Iterable[str]) -> dict[str, Any]:
    """For the folder of each view that holds one of these, all that it takes to make it again."""
    matches = {match[1]: match for match in map(_VIEW.fullmatch, paths) if match}
    return {
        f"{root}/{match[3]}": storage.read_json(root, _CONTENTS) for root, match in matches.items()
    }


def lay_out(root: str, links: Mapping[str, str], empty: Iterable[str]) -> None:
    os.makedirs(root, exist_ok=True)
    for name in (*links, *empty):
        os.makedirs(os.path.dirname(path := f"{root}/{name}"), exist_ok=True)
        os.symlink(links[name], path) if name in links else open(path, "xb").close()


def _library() -> Any:
    # The package loads its modules lazily, and offers these only once they are imported.
    for module in ("errors", "constants"):
        require(f"huggingface_hub.{module}", extra="hub")
    return require("huggingface_hub", extra="hub")


def _is_of_the_hub(error: BaseException) -> bool:
    """Its HTTP client differs between releases, and a download that is cut is a bare OSError."""
    is_cut = type(error) is OSError and error.errno is None
    return is_cut or type(error).__module__.startswith(("huggingface_hub", "httpx", "httpcore"))


def _note(folder: str, key: Any) -> str:
    name = storage.digest_of([1, _library().constants.ENDPOINT, key])
    return os.path.join(storage.cache_folder(), FOLDER, folder, f"{name}.json")


def _keep(note: str, value: Any) -> None:
    os.makedirs(os.path.dirname(note), exist_ok=True)
    storage.write_json(note, value)
