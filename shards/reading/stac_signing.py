"""HTTP requests to STAC services, and the signing of asset URLs.

URLs are signed when a file is opened, so no signature is stored and none expires while it waits for its turn.
"""

import json
import re
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

from bimim.errors import UserError, import_extra, require
from bimim.utils.http import TIMEOUT_SECONDS, redact_url

_RETRY_COUNT, _RETRIED_STATUSES = 4, (408, 429, 500, 502, 503, 504)
_SIGNATURE_SECONDS = 600  # a signature is reused for this long, since GDAL caches blocks by URL
_PLANETARY_COMPUTER = "planetarycomputer.microsoft.com"
_signatures: dict[str, tuple[float, str]] = {}  # the time of signing and the signed URL, by href


def create_stac_io() -> Any:
    """Return pystac-client's HTTP client. It retries searches, which are POST requests, and obeys Retry-After."""
    stac_api_io, urllib3 = import_extra("pystac_client.stac_api_io", "stac"), import_extra("urllib3", "stac")
    retry = urllib3.Retry(
        _RETRY_COUNT,
        backoff_factor=0.25,
        status_forcelist=_RETRIED_STATUSES,
        allowed_methods=None,
        raise_on_status=False,
    )
    return stac_api_io.StacApiIO(timeout=TIMEOUT_SECONDS, max_retries=retry)


def describe_request_error(error: Exception) -> str:
    """Return the status and the start of the response, or else the cause, without any query string."""
    status, text = getattr(error, "status_code", None), re.sub(r"\?\S+|<[^>]*>", " ", str(error))
    return f"HTTP status {status}: " * bool(status) + " ".join(text.split())[:200].rstrip(".")


@dataclass(frozen=True)
class SignedUrlFlow:
    """A flow of a `signedUrl` scheme in STAC's authentication extension."""

    endpoint: str
    method: str
    parameters: tuple[tuple[str, str], ...]  # the name and the location (query, header or body) of each
    response_field: str | None

    def sign_url(self, href: str, renews: bool = False) -> str:
        signing_time, url = _signatures.get(href, (0, ""))
        if renews or not url or time.monotonic() - signing_time > _SIGNATURE_SECONDS:
            _signatures[href] = time.monotonic(), (url := self._request_url(href))
        return url

    def _request_url(self, href: str) -> str:
        values, failure = _list_parameter_values(href), f"{redact_url(self.endpoint)} did not sign {redact_url(href)}"
        query, headers, body = (
            {name: values[name.lower()] for name, location in self.parameters if location == expected}
            for expected in ("query", "header", "body")
        )
        session = create_stac_io().session
        try:
            response = session.request(
                self.method, self.endpoint, params=query, headers=headers, json=body or None, timeout=TIMEOUT_SECONDS
            )
            require(response.ok, f"HTTP status {response.status_code}")
            url = json.loads(response.text)[self.response_field] if self.response_field else response.text.strip('"\n')
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise UserError(f"{failure} ({describe_request_error(error)}). Check your access to it.") from None
        require(str(url).startswith(("http://", "https://")), f"{failure}: its response is no http or https URL.")
        return url


@dataclass(frozen=True)
class PlanetaryComputerSigner:
    """Its items declare no scheme. Its SDK requests a token for each storage container, and renews it in time."""

    def sign_url(self, href: str, renews: bool = False) -> str:
        try:
            return import_extra("planetary_computer", "stac").sign_url(href)
        except OSError as error:
            cause = describe_request_error(error)
            raise UserError(f"The Planetary Computer did not sign {href} ({cause}). Try again later.") from None


Signer = SignedUrlFlow | PlanetaryComputerSigner


def find_signer(item: dict[str, Any], asset: dict[str, Any], schemes: dict[str, Any]) -> Signer | None:
    """Return what signs the href of `asset`. `schemes` is the `auth:schemes` of its `item` or collection."""
    for scheme in (schemes.get(name, {}) for name in asset.get("auth:refs", ())):
        for flow in scheme["flows"].values() if scheme.get("type") == "signedUrl" else ():
            declared, known_names = flow.get("parameters", {}), _list_parameter_values("")
            unknown = [name for name in declared if name.lower() not in known_names and declared[name].get("required")]
            require(
                not unknown,
                f"Signing the assets of {item['id']} needs the parameters {', '.join(unknown)}, whose values BIMIM "
                "cannot derive. Sign the items with the provider's tools, and save them to a file.",
            )
            parameters = tuple((name, declared[name]["in"]) for name in declared if name.lower() in known_names)
            return SignedUrlFlow(flow["authorizationApi"], flow["method"], parameters, flow.get("responseField"))
    if any(urlsplit(link["href"]).hostname == _PLANETARY_COMPUTER for link in item.get("links", ())):
        return PlanetaryComputerSigner()
    return None


def _list_parameter_values(href: str) -> dict[str, str]:
    """Return the values of the parameters that the extension's examples name. The bucket begins an S3 host's name."""
    parts = urlsplit(href)
    bucket = re.split(r"\.s3[.-]", parts.netloc)[0]
    return {"href": href, "url": href, "bucket": bucket, "key": unquote(parts.path.lstrip("/"))}
