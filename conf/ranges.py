"""Checks that the schema's dataclasses share."""


def within(section: object, **ranges: tuple[float, float]) -> None:
    """Refuse a field outside its closed range; NaN is outside any."""
    for key, (least, most) in ranges.items():
        value = getattr(section, key)
        if value is not None and not least <= value <= most:
            raise ValueError(f"{key} must be between {least:,} and {most:,}, got {value}")


def distinct(section: object, *keys: str) -> None:
    for key in keys:
        values = getattr(section, key)
        if values is not None and (not values or len(set(values)) < len(values)):
            raise ValueError(f"{key} must list at least one entry and none twice, got {list(values)}")
