"""The client of each bucket: obstore, with the credentials that the provider's library finds."""

import functools
import importlib.machinery
import importlib.util
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from dlimp._base.extras import require

# For each scheme, the extra that installs its packages, and those by their modules.
PACKAGES = {
    "gs": ("gcs", {"obstore": "obstore", "google.auth": "google-auth", "requests": "requests"}),
    "s3": ("s3", {"obstore": "obstore", "boto3": "boto3"}),
}
RETRIES, FIRST_PAUSE_SECONDS = 8, 0.1
_SILENCE_SECONDS = 120
_lock = threading.Lock()
_is_inherited = False
# The name of an object or a folder within its bucket, its size, and an object's version.
Row = tuple[str, int, str | None]


class Client(NamedTuple):
    store: Any
    # What lies in a folder, or with True all that lies below it.
    rows: Callable[[str, bool], list[Row]]


def _after_fork() -> None:
    global _lock, _is_inherited
    _lock, _is_inherited = threading.Lock(), "obstore" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def to_install(scheme: str) -> str:
    """As pip's arguments."""
    return " ".join(PACKAGES[scheme][1].values())


def require_packages(url: str) -> None:
    extra, packages = PACKAGES[scheme := url.partition(":")[0]]
    for module in packages:
        require(module, extra=extra, install=to_install(scheme))


def of(url: str) -> tuple[Client, str]:
    """Its bucket's client, and its name there."""
    scheme, _, bucket, *name = url.split("/", 3)
    with _lock:
        return _connect(f"{scheme}//{bucket}", os.getpid()), "".join(name)


def is_error(error: BaseException | None, *kinds: str) -> bool:
    """Goes by name, since a forked process has other classes than its parent."""
    return type(error).__name__.removesuffix("Error") in kinds


@functools.cache
def _connect(url: str, process: int) -> Client:
    """A forked process cannot use its parent's connections."""
    require_packages(url)
    if _is_inherited:
        _import_anew()
    pause = timedelta(seconds=FIRST_PAUSE_SECONDS)
    backoff = {"init_backoff": pause, "max_backoff": 150 * pause, "base": 3}
    # The default of 30 s for a whole request is too little for a large one.
    limits = {"timeout": "1day", "read_timeout": f"{_SILENCE_SECONDS}s"}
    return (_google if url.startswith("gs") else _amazon)(
        url.partition("://")[2],
        retry_config={"max_retries": RETRIES, "backoff": backoff},
        client_options={"allow_http": True, **limits},
    )


def _import_anew() -> None:
    """obstore starts its threads once, and a fork has none. A copy of its library starts anew."""
    global _is_inherited
    name = "obstore._obstore"
    with tempfile.NamedTemporaryFile(prefix="dlimp-", suffix=".so") as copy:
        folder = sys.modules["obstore"].__path__[0]
        found: Any = importlib.machinery.PathFinder.find_spec(name, [folder])
        shutil.copyfile(found.origin, copy.name)
        for module in [one for one in sys.modules if one.partition(".")[0] == "obstore"]:
            del sys.modules[module]
        spec: Any = importlib.util.spec_from_file_location(name, copy.name)
        sys.modules[name] = library = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(library)
    importlib.import_module("obstore")
    _is_inherited = False


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "on", "yes", "y")


def _retrying(fn: Callable[[], Any], is_passing: Callable[[Exception], bool]) -> Any:
    for number in range(RETRIES):
        try:
            return fn()
        except Exception as error:
            if not is_passing(error):
                raise
        time.sleep(FIRST_PAUSE_SECONDS * 2**number)
    return fn()


def _amazon(bucket: str, **options: Any) -> Client:
    import botocore.config
    import botocore.exceptions
    import botocore.session
    from obstore.auth.boto3 import Boto3CredentialProvider
    from obstore.store import S3Store

    session = botocore.session.get_session()
    if _is_set("AWS_SKIP_SIGNATURE") or session.get_credentials() is None:
        options["skip_signature"] = True
    else:
        # botocore promises no more than this of what it hands out.
        options["credential_provider"] = Boto3CredentialProvider(session, ttl=timedelta(minutes=10))
    if authority := session.get_config_variable("ca_bundle"):
        options["client_options"]["root_certificate"] = Path(authority).read_bytes()
    unsigned = botocore.config.Config(signature_version=botocore.UNSIGNED)
    first = session.create_client("s3", os.environ.get("AWS_REGION"), config=unsigned)
    # obstore follows no redirect to a bucket's region. Even a refusal names that.
    try:
        reply = first.head_bucket(Bucket=bucket)
    except botocore.exceptions.ClientError as error:
        reply = error.response
    region = reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
    place = (session.create_client("s3", region, config=unsigned) if region else first).meta
    options |= {"region": place.region_name, "endpoint": place.endpoint_url}
    store = S3Store(bucket, disable_bulk_delete=True, **options)

    def rows(folder: str, is_deep: bool) -> list[Row]:
        if is_deep:
            found: Any = {"objects": store.list(folder).collect(), "common_prefixes": []}
        else:
            found = store.list_with_delimiter(folder)
        objects = ((one["path"], one["size"], one["e_tag"]) for one in found["objects"])
        return [*((f"{name}/", 0, None) for name in found["common_prefixes"]), *objects]

    def is_cut(error: Exception) -> bool:
        """obstore retries a listing only until its reply begins."""
        return "list response body" in str(error)

    return Client(store, lambda *given: _retrying(lambda: rows(*given), is_cut))


def _google(bucket: str, **options: Any) -> Client:
    import google.auth
    import requests
    from google.auth.transport.requests import AuthorizedSession
    from obstore.auth.google import GoogleCredentialProvider
    from obstore.store import GCSStore

    server = os.environ.get("STORAGE_EMULATOR_HOST") or "https://storage.googleapis.com"
    server = (server if "://" in server else f"http://{server}").rstrip("/")
    session, credentials = requests.Session(), None
    try:
        if not _is_set("GOOGLE_SKIP_SIGNATURE"):
            credentials = google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])[0]
    except google.auth.exceptions.DefaultCredentialsError:
        if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
            raise
    # obstore signs every write, and with no provider would ask the metadata server for a token.
    options["credential_provider"] = lambda: {"token": "anonymous", "expires_at": None}
    if credentials:
        session = AuthorizedSession(credentials)
        options["credential_provider"] = GoogleCredentialProvider(credentials)
    store = GCSStore(bucket, base_url=server, skip_signature=not credentials, **options)

    def page(query: dict[str, str]) -> Any:
        url = f"{server}/storage/v1/b/{bucket}/o"
        reply = session.get(url, params=query, timeout=_SILENCE_SECONDS)
        if kind := {403: PermissionError, 404: FileNotFoundError}.get(reply.status_code):
            raise kind(reply.reason)
        reply.raise_for_status()
        return reply.json()

    def is_passing(error: Any) -> bool:
        if (reply := getattr(error, "response", None)) is not None:
            return reply.status_code in (408, 429) or reply.status_code >= 500
        return isinstance(error, requests.RequestException)

    def rows(folder: str, is_deep: bool) -> Iterator[Row]:
        """obstore's listings lack the generations, which would take a request for each object."""
        query = {"prefix": folder and f"{folder}/", **({} if is_deep else {"delimiter": "/"})}
        query["fields"] = "nextPageToken,prefixes,items(name,size,generation)"
        while True:
            found = _retrying(lambda: page(query), is_passing)
            yield from ((name, 0, None) for name in found.get("prefixes", ()))
            yield from (
                (i["name"], int(i["size"]), i["generation"]) for i in found.get("items", ())
            )
            if not (token := found.get("nextPageToken")):
                return
            query["pageToken"] = token

    return Client(store, lambda *given: list(rows(*given)))
