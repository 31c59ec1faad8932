"""The bucket in which a workspace keeps the content of its large files, and the results of `pgfs objects`."""

import re
from urllib.parse import urlsplit

import msgspec

from pgfs.errors import UsageError
from pgfs.util import sizes

USUAL_THRESHOLD = 1 << 20
LEAST_THRESHOLD = 64 << 10

_URL = re.compile(r"s3://[A-Za-z0-9][\w.-]{1,254}(/[\w!*'()=+-][\w.!*'()=+-]*)*", re.ASCII)
_LONGEST_URL = 800  # a key has at most 1,024 bytes
_HOST = re.compile(r"[\w.:-]+", re.ASCII)
_REGION = re.compile(r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?")
_WHERE_CREDENTIALS_GO = "credentials come from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or ~/.aws"


class Bucket(msgspec.Struct, frozen=True):
    """S3-compatible storage for the content of large files. It holds no credentials."""

    url: str
    """s3://BUCKET or s3://BUCKET/PREFIX."""
    endpoint: str | None = None
    """If None, pgfs stores the one in the AWS configuration, or else uses AWS itself. Likewise for `region`."""
    region: str | None = None
    threshold: int | str = USUAL_THRESHOLD
    """The smallest file that goes there: bytes, or a size such as "4M"."""


class Objects(msgspec.Struct):
    """A workspace's object storage. Without any, `url` is None."""

    url: str | None = None
    endpoint: str | None = None
    region: str | None = None
    threshold: int | None = None
    """None while `objects off` is moving content back."""
    folder: str | None = None
    """The URL below which all of the workspace's objects lie."""
    objects: int = 0
    bytes: int = 0
    unused: int = 0
    """How many of those bytes no chunk needs."""
    inherited: int = 0
    """Objects written before a failover, or by the database that this is a copy of. gc does not delete them."""
    moved: int = 0
    """The bytes that this call moved, either way."""
    notes: list[str] = []
    dry_run: bool = False


def checked_url(url: str) -> str:
    """The error does not quote the URL, since it may hold a secret."""
    if not (_URL.fullmatch(url := url.rstrip("/")) and len(url) <= _LONGEST_URL):
        hint = "write it like s3://BUCKET/PREFIX, in letters, digits and - _ . ; give a server with --endpoint"
        raise UsageError("That is not the URL of a bucket.", _WHERE_CREDENTIALS_GO if "@" in url else hint)
    return url


def checked_endpoint(endpoint: str) -> str:
    if "@" in endpoint or "?" in endpoint:
        raise UsageError("An endpoint is stored, so it may not hold credentials.", _WHERE_CREDENTIALS_GO)
    try:
        parts = urlsplit(endpoint)
        is_sound = parts.scheme in ("http", "https") and parts.port != 0 and _HOST.fullmatch(parts.hostname or "")
    except ValueError:
        is_sound = False
    if not (is_sound and re.fullmatch(r"[!-~]+", endpoint) and "#" not in endpoint):
        raise UsageError("That is not an endpoint.", "write it like https://s3.example.com or http://127.0.0.1:8333")
    return endpoint.rstrip("/")


def checked_region(region: str) -> str:
    if not _REGION.fullmatch(region):
        raise UsageError(f"{region!r} is not a region.", "write it like eu-west-1")
    return region


def checked_threshold(threshold: int | str) -> int:
    size = sizes.parse(threshold) if isinstance(threshold, str) else threshold
    if not LEAST_THRESHOLD <= size <= sizes.LARGEST:
        raise UsageError(
            f"The threshold is at least {sizes.spell(LEAST_THRESHOLD)} and at most {sizes.spell(sizes.LARGEST)}.",
            "write it like 1M",
        )
    return size


def checked(bucket: Bucket) -> Bucket:
    return Bucket(
        checked_url(bucket.url),
        None if bucket.endpoint is None else checked_endpoint(bucket.endpoint),
        None if bucket.region is None else checked_region(bucket.region),
        checked_threshold(bucket.threshold),
    )
