"""Finds the STAC items at a location: an item, an item collection, a static catalogue or a search API."""

import json
import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from bimim.errors import UserError, format_count, format_truncated_list, import_extra, require
from bimim.utils.files import read_text
from bimim.utils.http import TIMEOUT_SECONDS, redact_url
from shards.reading.archives import ARCHIVE_SUFFIXES
from shards.reading.area import read_area
from shards.reading.options import SelectionOptions
from shards.reading.source import IMAGE_SUFFIXES, Source
from shards.reading.stac_items import build_item_source, read_item_period, resolve_href
from shards.reading.stac_signing import create_stac_io, describe_request_error

log = logging.getLogger("bimim.shards")
MAX_ITEMS, _PAGE_SIZE = 10_000, 100
_JSON_SUFFIXES = (".json", ".geojson")
Document = dict[str, Any]


def is_stac_location(location: str) -> bool:
    """Whether `location` is a JSON file, or a URL that does not serve imagery. An API's URL has no suffix."""
    if not location.startswith(("http://", "https://")):
        return location.lower().endswith(_JSON_SUFFIXES) and Path(location).expanduser().is_file()
    parts = urlsplit(location)
    if parts.path.lower().endswith((*IMAGE_SUFFIXES, *ARCHIVE_SUFFIXES, *_JSON_SUFFIXES, ".vrt")) or parts.username:
        return parts.path.lower().endswith(_JSON_SUFFIXES)
    request = Request(location, headers={"Range": "bytes=0-63", "Accept": "application/json, */*;q=0.1"})
    # After a failure, the request for the STAC document is retried and reports the cause.
    with suppress(OSError, HTTPException), urlopen(request, timeout=TIMEOUT_SECONDS) as response:
        return response.read(64).lstrip().startswith((b"{", b"<!"))
    return True


def find_stac_sources(location: str, options: SelectionOptions) -> list[Source]:
    """Return a source for each item at `location` that has imagery and matches `options`."""
    try:
        return _Search(location, options).find_sources()
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        if isinstance(error, UserError):
            raise
        cause = f"the field {error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"{redact_url(location)} is not valid STAC: {cause}. Check it with a validator.") from None


class _Search:
    """Every condition is tested here, also on the results of an API, which need not implement all of them."""

    def __init__(self, location: str, options: SelectionOptions) -> None:
        self.name, self.options, self.periods = redact_url(location), options, options.parse_periods()
        self.location = location if "://" in location else os.path.abspath(os.path.expanduser(location))
        self.bounds = None if options.aoi is None else read_area(options.aoi).compute_geographic_bounds()
        self.collections, self.is_api = Counter[str](), False  # the collections that were seen, matching or not
        self._read_collection = cache(self._read_document)

    def find_sources(self) -> list[Source]:
        sources, exclusions, collections = dict[tuple, Source](), Counter[str](), set[str]()
        for index, (item, base) in enumerate(self._iterate_items(self.location, set())):
            self._check_item_count(index + 1)
            self.collections[collection := item.get("collection") or ""] += 1
            footprint = self._clip_footprint(item)
            if reason := self._find_exclusion(item, footprint):
                exclusions[reason] += 1
            elif source := build_item_source(item, base, self._find_auth_schemes(item, base), footprint):
                sources[collection, item["id"]] = source
                collections.add(collection)
            else:
                exclusions["without a raster asset"] += 1
        excluded = ", ".join(f"{count:,} {reason}" for reason, count in exclusions.items())
        if not sources:
            raise UserError(
                f"No item of {self.name} matches{f' ({excluded})' * bool(excluded)}. {self._format_advice()}"
            )
        require(
            len(collections) == 1 or not self.is_api,
            f"{self.name} has the collections {format_truncated_list(sorted(collections), 20)}. Pass --collection.",
        )
        log.info(f"{self.name}: {format_count(len(sources), 'item')}.{f' Left out: {excluded}.' * bool(excluded)}")
        return [*sources.values()]

    def _find_exclusion(self, item: Document, footprint: Any) -> str | None:
        collection, max_cloud = self.options.collection, self.options.max_cloud
        first, last = read_item_period(item)
        if collection and item.get("collection", collection) != collection:
            return "of another collection"
        if self.periods and not any(start <= last and first <= end for start, end in self.periods):
            return "outside --dates"
        if footprint is not None and footprint.is_empty:
            return "outside --aoi"
        if max_cloud is not None and (item["properties"].get("eo:cloud_cover") or 0) / 100 > max_cloud:
            return f"with over {100 * max_cloud:g} % cloud (--max-cloud)"
        return None

    def _clip_footprint(self, item: Document) -> Any:
        """Return the part of the item's geometry within `bounds`, or None if it is unknown."""
        if not item.get("geometry"):
            return None
        shapely = import_extra("shapely", "stac")
        footprint = shapely.make_valid(shapely.geometry.shape(item["geometry"]))
        if any(part.bounds[2] - part.bounds[0] > 180 for part in shapely.get_parts(footprint)):
            return None  # it is not cut at the antimeridian, and so describes the rest of the globe
        if not self.bounds:
            return footprint
        west, south, east, north = self.bounds
        spans = [(west, east)] if west <= east else [(west, 180), (-180, east)]
        return footprint & shapely.union_all([shapely.box(left, south, right, north) for left, right in spans])

    def _find_auth_schemes(self, item: Document, base: str) -> Document:
        schemes, links = item["properties"].get("auth:schemes"), _list_links(item, base, "collection")
        if not schemes and links and any("auth:refs" in asset for asset in item["assets"].values()):
            return self._read_collection(links[0]).get("auth:schemes", {})
        return schemes or {}

    def _format_advice(self) -> str:
        if self.options.collection and self.is_api and not self.collections:
            with suppress(UserError):
                for link in _list_links(self._read_document(self.location), self.location, "data"):
                    pages = self._iterate_pages(self._stac_io.get_pages(link))
                    self.collections.update(entry["id"] for page in pages for entry in page["collections"])
        if self.options.collection and self.collections and self.options.collection not in self.collections:
            return f"Choose a --collection among {format_truncated_list(sorted(self.collections), 40)}."
        return "Check --collection, --aoi, --dates and --max-cloud."

    def _check_item_count(self, count: int) -> None:
        message = f"{self.name} has over {MAX_ITEMS:,} items to search. Narrow it with --collection, --aoi or --dates."
        require(count <= MAX_ITEMS, message)

    def _iterate_items(self, location: str, visited: set[str]) -> Iterator[tuple[Document, str]]:
        """Yield each item below `location`, with the location that its relative hrefs refer to."""
        visited.add(location)
        document = self._read_document(location)
        if document.get("type") == "Feature" and "assets" in document:
            yield document, location
        elif document.get("type") == "FeatureCollection" and all("assets" in item for item in document["features"]):
            has_pages = "://" in location and _list_links(document, location, "next")
            yield from self._iterate_features(self._stac_io.get_pages(location) if has_pages else [document], location)
        elif "links" not in document or "features" in document:
            raise UserError(f"{redact_url(location)} is not a STAC item, item collection, catalogue or API.")
        elif document.get("type") == "Collection" and self.options.collection not in (None, document["id"]):
            self.collections[document["id"]] += 1
        elif "://" in location and (pages := self._search_api(document, location)):
            self.is_api = True
            yield from self._iterate_features(pages, location)
        else:
            for link in _list_links(document, location, "item") + _list_links(document, location, "child"):
                yield from () if link in visited else self._iterate_items(link, visited)

    def _search_api(self, document: Document, location: str) -> Iterator[Document] | None:
        """Return the pages of the search of a landing page or of an API's collection, or None for static STAC."""
        starts, ends = zip(*self.periods, strict=True) if self.periods else ((), ())
        conditions: Document = {"bbox": self.bounds, "limit": _PAGE_SIZE}
        if self.periods:
            start, end = f"{min(starts)}T00:00:00Z", f"{max(ends)}T23:59:59.999999Z"
            conditions["datetime"] = (
                f"{start if min(starts).year > 1 else '..'}/{end if max(ends).year < 9999 else '..'}"
            )
        links = [link for link in document["links"] if link["rel"] == "search" and "html" not in link.get("type", "")]
        if links and document.get("type") != "Collection":
            link = max(links, key=lambda link: link.get("method") == "POST")
            conditions["collections"] = self.options.collection
        elif links := [link for link in document["links"] if link["rel"] == "items"]:
            link = links[0]
        else:
            return None
        url, method = resolve_href(link["href"], location), link.get("method", "GET")
        search_class = import_extra("pystac_client", "stac").ItemSearch
        return search_class(url, method=method, stac_io=self._stac_io, **conditions).pages_as_dicts()

    def _iterate_features(self, pages: Any, location: str) -> Iterator[tuple[Document, str]]:
        for page in self._iterate_pages(pages):
            self._check_item_count(page.get("numberMatched") or page.get("context", {}).get("matched") or 0)
            for item in page["features"]:
                own_links = [link["href"] for link in item.get("links", ()) if link["rel"] == "self"]
                is_usable = own_links and ("://" in own_links[0] or os.path.isabs(own_links[0]))
                yield item, resolve_href(own_links[0], location) if is_usable else location

    def _iterate_pages(self, pages: Any) -> Iterator[Document]:
        try:
            yield from pages
        except import_extra("pystac_client.exceptions", "stac").APIError as error:
            cause = describe_request_error(error)
            raise UserError(f"The search of {self.name} failed ({cause}). Check the options, or retry later.") from None

    def _read_document(self, location: str) -> Document:
        name = redact_url(location)
        if "://" in location:
            try:
                text = self._stac_io.request(location)
            except import_extra("pystac_client.exceptions", "stac").APIError as error:
                raise UserError(f"{name} cannot be read ({describe_request_error(error)}). Check the URL.") from None
        else:
            require(os.path.isfile(location), f"{self.name} links to {location}, but there is no such file.")
            text = read_text(Path(location))
        try:
            return json.loads(text)
        except ValueError as error:
            raise UserError(f"{name} is not JSON ({error}). Give a STAC item, catalogue or API.") from None

    @cached_property
    def _stac_io(self) -> Any:
        return create_stac_io()


def _list_links(document: Document, location: str, relation: str) -> list[str]:
    return [resolve_href(link["href"], location) for link in document.get("links", ()) if link["rel"] == relation]
