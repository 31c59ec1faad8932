"""The S3 client, and the translation of its errors. This is the only importer of botocore, which is optional."""

import asyncio
import base64
import contextlib
import functools
import hashlib
import logging
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from pgfs import extras
from pgfs.errors import PgfsError, RefusedError, UnavailableError

log = logging.getLogger(__name__)
T = TypeVar("T")

_REQUESTS_AT_ONCE = 8
_CONNECT_SECONDS, _READ_SECONDS, _ATTEMPTS = 3, 10, 3
_TRANSIENT_CODES = ("RequestTimeout", "SlowDown", "BadDigest", "IncompleteBody", "OperationAborted")
_CREDENTIALS_HINT = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, or write ~/.aws/credentials"


class NoBucketError(PgfsError):
    """The storage service is reachable, but the bucket does not exist."""


class Version(NamedTuple):
    """One version of an object, in a bucket with versioning."""

    key: str
    id: str
    is_current: bool
    """False for an older version, and for a delete marker."""


class S3Bucket:
    """The client of one bucket. Its methods take full keys, which include the prefix from the bucket's URL."""

    def __init__(self, name: str, endpoint: str | None, region: str | None) -> None:
        self._name, self._endpoint, self._region = name, endpoint, region
        self._described = f"s3://{name}" + f" at {endpoint}" * bool(endpoint)
        self._client: Any = None
        self._client_lock = threading.Lock()
        self._slots = threading.Semaphore(_REQUESTS_AT_ONCE)
        self._problem: str | None = None

    async def put(self, key: str, data: bytes) -> None:
        """Uploads an object with its MD5, so that the service rejects data that was damaged on the way."""

        def request(client: Any) -> None:
            digest = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
            client.put_object(Bucket=self._name, Key=key, Body=data, ContentMD5=digest)

        await self._request("write to", request)

    async def get(self, key: str, start: int, end: int) -> bytes | None:
        """Reads a range of an object. It returns None if the object is missing, and fewer bytes if it is too short."""

        def request(client: Any) -> bytes | None:
            try:
                body = client.get_object(Bucket=self._name, Key=key, Range=f"bytes={start}-{end - 1}")["Body"]
            except client.exceptions.ClientError as error:
                if _code(error) not in ("NoSuchKey", "InvalidRange"):
                    raise
                return None if _code(error) == "NoSuchKey" else b""
            with contextlib.closing(body):
                return bytes(body.read())

        return await self._request("read from", request)

    async def sizes(self, prefix: str) -> dict[str, int]:
        """The size of each object whose key starts with `prefix`."""

        def request(client: Any) -> dict[str, int]:
            pages = client.get_paginator("list_objects_v2").paginate(Bucket=self._name, Prefix=prefix)
            return {each["Key"]: each["Size"] for page in pages for each in page.get("Contents", ())}

        return await self._request("list", request)

    async def versions(self, prefix: str) -> list[Version]:
        """Lists all versions, including those of deleted objects. It is empty if the service cannot list versions."""

        def request(client: Any) -> list[Version]:
            try:
                pages = client.get_paginator("list_object_versions").paginate(Bucket=self._name, Prefix=prefix)
                return [
                    Version(
                        each["Key"], each.get("VersionId", "null"), kind == "Versions" and each.get("IsLatest", False)
                    )
                    for page in pages
                    for kind in ("Versions", "DeleteMarkers")
                    for each in page.get(kind, ())
                ]
            except client.exceptions.ClientError as error:
                if _code(error) != "NotImplemented":
                    raise
                return []

        return await self._request("list the versions in", request)

    async def delete(self, key: str, version: str | None = None) -> None:
        """Deletes one object. There is no bulk delete, because services disagree on the checksum that it needs."""
        which = {"VersionId": version} if version else {}
        await self._request("delete from", lambda client: client.delete_object(Bucket=self._name, Key=key, **which))

    async def _request(self, verb: str, request: Callable[[Any], T]) -> T:
        """Runs a request in a daemon thread. An executor's thread would keep the process from exiting."""
        future: Future[T] = Future()

        def run() -> None:
            with self._slots:
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(self._attempt(verb, request))
                    except Exception as error:
                        future.set_exception(error)

        threading.Thread(target=run, name="objects", daemon=True).start()
        return await asyncio.wrap_future(future)

    def _attempt(self, verb: str, request: Callable[[Any], T]) -> T:
        try:
            with self._client_lock:
                client = self._client = self._client or _connect(self._endpoint, self._region)
            result = request(client)
        except Exception as error:
            if not (failure := error if isinstance(error, PgfsError) else self._translate(verb, error)):
                raise
            if not isinstance(failure, UnavailableError):
                self._client = None  # a new client reads the credentials again
            if self._problem != failure.cause:
                log.info("%s", failure.cause)  # a mount retries silently, so only the log shows why it waits
            self._problem = failure.cause
            raise failure from None
        self._problem = None
        return result

    def _translate(self, verb: str, error: Exception) -> PgfsError | None:
        """Never repeats a message from the service or from botocore, since some of those quote credentials."""
        import urllib3
        from botocore import exceptions

        start = f"Cannot {verb} object storage, {self._described}"
        if isinstance(error, exceptions.ClientError):
            code, status = _code(error), error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            if code == "NoSuchBucket":
                return NoBucketError(f"{start}: there is no such bucket.", "create it, or check its name and endpoint")
            if status >= 500 or status == 429 or code in _TRANSIENT_CODES:
                return UnavailableError(f"{start}: it failed with {code}.", "try again when it is back")
            if status in (401, 403) or "Token" in code:
                hint = "check the AWS credentials, and that they may list, get, put and delete objects there"
                return RefusedError(f"{start}: it refused with {code}.", hint)
            return PgfsError(f"{start}: it answered {code}.", "check the endpoint and the region")
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            return PgfsError(f"{start}: no AWS credentials were found.", _CREDENTIALS_HINT)
        if isinstance(error, exceptions.SSLError):
            return UnavailableError(f"{start}: TLS failed.", "check the endpoint; AWS_CA_BUNDLE names a private CA")
        broken = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
        if isinstance(error, (*broken, urllib3.exceptions.HTTPError, OSError)):
            return UnavailableError(f"{start}: it does not answer.", "check that it runs, and can be reached from here")
        if type(error).__module__.startswith("botocore") or isinstance(error, ValueError | RuntimeError):
            return PgfsError(f"{start}: {type(error).__name__}.", "check the endpoint, and the AWS configuration")
        return None


@functools.cache
def store(name: str, endpoint: str | None, region: str | None) -> S3Bucket:
    """Returns a shared client, since a client is slow to create and keeps its connections open."""
    return S3Bucket(name, endpoint, region)


def configured(endpoint: str | None, region: str | None) -> tuple[str | None, str | None]:
    """Fills in a missing endpoint or region from this machine's AWS configuration.

    The result is saved with the workspace, so other machines need not have the same configuration.
    """
    session = _session()
    import botocore
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError

    try:
        meta = session.create_client(
            "s3", region, endpoint_url=endpoint, config=Config(signature_version=botocore.UNSIGNED)
        ).meta
        region = region or session.get_config_variable("region")
    except (BotoCoreError, ValueError) as error:
        cause = f"The AWS configuration cannot be used: {type(error).__name__}."
        raise PgfsError(cause, "check the endpoint, AWS_PROFILE and ~/.aws/config") from None
    is_aws = (urlsplit(meta.endpoint_url).hostname or "").endswith(
        ".amazonaws.com"
    ) and ".vpce." not in meta.endpoint_url
    return endpoint or (None if is_aws else meta.endpoint_url), region


async def run_concurrently(requests: Iterable[Awaitable[T]]) -> list[T]:
    """Awaits a few requests at a time, and returns their results in order. The first failure cancels the rest."""
    waiting, results = enumerate(requests), dict[int, T]()

    async def work() -> None:
        for number, request in waiting:
            results[number] = await request

    workers = [asyncio.ensure_future(work()) for _ in range(_REQUESTS_AT_ONCE)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
    return [results[number] for number in range(len(results))]


def require_library() -> None:
    with extras.needing("s3"):
        import botocore  # noqa: F401


def _session() -> Any:
    require_library()
    import botocore.session

    return botocore.session.Session()


def _connect(endpoint: str | None, region: str | None) -> Any:
    session = _session()
    from botocore.config import Config

    session.set_config_variable("ignore_configured_endpoint_urls", True)  # every machine must reach the same store
    config = Config(
        connect_timeout=_CONNECT_SECONDS,
        read_timeout=_READ_SECONDS,
        retries={"mode": "standard", "total_max_attempts": _ATTEMPTS},
        max_pool_connections=_REQUESTS_AT_ONCE,
        s3={"addressing_style": "path" if endpoint else "auto"},
        # Many services lack the newer checksums. Uploads are checked by their MD5, and downloads by the chunks' hashes.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    session.register("before-call.s3.ListObjectVersions", _ask_for_s3_format)
    return session.create_client("s3", region or "us-east-1", endpoint_url=endpoint, config=config)


def _ask_for_s3_format(params: dict[str, Any], **_: object) -> None:
    """Without this header, Google Cloud Storage answers in its own format, which botocore reads as an empty list."""
    params["headers"]["x-goog-interop-list-objects-format"] = "enabled"


def _code(error: Any) -> str:
    code = str(error.response.get("Error", {}).get("Code") or "")
    return code if code.isascii() and code.isalnum() and len(code) < 50 else "an error"
