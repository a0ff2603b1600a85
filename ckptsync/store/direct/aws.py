"""Keys, region and endpoint, as the `aws` command finds them. botocore reads the variables, profiles and roles."""

import contextlib
import functools
import os
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from ckptsync.errors import NeedsPerson
from ckptsync.util import secrets

_REMEDY = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"


class Account:
    """Importing botocore takes a while, so that is left until the variables do not settle a question."""

    @functools.cached_property
    def endpoint(self) -> str | None:
        """`None` for AWS itself."""
        if url := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
            return url.rstrip("/")
        services = self._session.full_config.get("services", {}) if self._profile.get("services") else {}
        for_s3 = services.get(self._profile.get("services"), {}).get("s3", {})
        return (for_s3.get("endpoint_url") or self._profile.get("endpoint_url") or "").rstrip("/") or None

    @functools.cached_property
    def region(self) -> str:
        given = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        return given or self._profile.get("region") or "us-east-1"

    @functools.cached_property
    def ca_bundle(self) -> str | None:
        return os.environ.get("AWS_CA_BUNDLE") or self._profile.get("ca_bundle")

    def keys(self) -> dict[str, Any]:
        """As obstore takes them. It asks again once they are said to expire, so a role's are renewed in time."""
        key, secret = os.environ.get("AWS_ACCESS_KEY_ID"), os.environ.get("AWS_SECRET_ACCESS_KEY")
        token = os.environ.get("AWS_SESSION_TOKEN") or None
        if not (key and secret):
            with _explaining():
                if not (found := self._session.get_credentials()):
                    raise NeedsPerson("There are no keys for S3", _REMEDY)
                key, secret, token = found.get_frozen_credentials()[:3]
        if not f"{key}{token or ''}".isascii() or not f"{key}{token or ''}".isprintable():
            raise NeedsPerson("The key for S3 holds a line break or an odd character", _REMEDY)
        expires_at = datetime.now(UTC) + timedelta(minutes=8)
        return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": expires_at}

    def client(self, timeout: float) -> Any:
        """botocore's own, for the calls that obstore lacks."""
        from botocore.config import Config

        options = {"retries": {"max_attempts": 0}, "s3": {"addressing_style": "path"}}
        config = Config(connect_timeout=timeout, read_timeout=10 * timeout, max_pool_connections=16, **options)
        with _explaining():
            return self._session.create_client("s3", self.region, endpoint_url=self.endpoint, config=config)

    @functools.cached_property
    def _profile(self) -> dict[str, Any]:
        files = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
        if not any(Path(os.path.expanduser(os.environ.get(name) or file)).exists() for name, file in files.items()):  # noqa: PTH111
            return {}
        with _explaining():
            return dict(self._session.get_scoped_config())

    @functools.cached_property
    def _session(self) -> Any:
        import botocore.session

        return botocore.session.Session()


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (BotoCoreError, ClientError, ValueError) as error:
        said = secrets.redacted(str(error).strip().partition("\n")[0])[:200].rstrip(".")
        raise NeedsPerson(f"The AWS settings cannot be used ({said})", f"correct them, or {_REMEDY}") from None
