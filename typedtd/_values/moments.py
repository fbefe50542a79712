"""Times with named zones, and the time types of pandas and pyarrow, as simpler values."""

from __future__ import annotations

import datetime as dt
from typing import Any

from .._base.errors import brief
from .._base.libraries import library


class UnknownZone(ValueError):  # noqa: N818
    """A stored time names a zone that this machine lacks."""


def zone_name(zone: dt.tzinfo | None) -> str | None:
    """The name, such as Europe/Paris, of a zone of `zoneinfo` or of `pytz`."""
    return getattr(zone, "key", None) or getattr(zone, "zone", None)


def _find_zone(name: str) -> dt.tzinfo:
    import zoneinfo

    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, OSError):
        raise UnknownZone(f"the time zone {brief(name)} is unknown; pip install tzdata") from None


def split_zoned(moment: dt.datetime | dt.time) -> list[Any]:
    """The time at its offset, the name of its zone, and its fold."""
    offset = moment.utcoffset()
    fixed = moment.replace(tzinfo=None if offset is None else dt.timezone(offset), fold=0)
    return [fixed, zone_name(moment.tzinfo), moment.fold]


def build_zoned(parts: list[Any]) -> Any:
    """The inverse of `split_zoned`. Where a zone's rules have changed, the instant is kept."""
    fixed, name, fold = parts
    moment = fixed.replace(tzinfo=fixed.tzinfo if name is None else _find_zone(name), fold=fold)
    return moment if moment.utcoffset() == fixed.utcoffset() else fixed.astimezone(moment.tzinfo)


def split_timestamp(stamp: Any) -> list[Any]:
    """A `pandas.Timestamp` as a `numpy.datetime64`, and its zone's name or its offset."""
    return [stamp.to_datetime64(), zone_name(stamp.tzinfo) or (stamp.tzinfo and stamp.utcoffset())]


def build_timestamp(parts: list[Any]) -> Any:
    """The inverse of `split_timestamp`."""
    instant, zone = parts
    stamp = library("pandas").Timestamp(instant)
    if zone is None:
        return stamp
    zone = _find_zone(zone) if isinstance(zone, str) else dt.timezone(zone)
    return stamp.tz_localize("UTC").tz_convert(zone)
