"""GR00T's `meta/modality.json`, which names parts of the state and action, views and labels."""

from collections.abc import Callable, Mapping
from typing import Any

from dlimp._base import annotations, storage

NAME = "meta/modality.json"
Groups = Mapping[str, Mapping[str, Mapping[str, Any]]]


def read(root: str, key_of: Callable[[str], str]) -> Groups:
    """As `Schema.groups`. `key_of` gives the key for the name of a feature."""
    if not storage.exists(path := storage.under(root, NAME)):
        return {}
    groups: dict[str, Any] = {}
    for section, entries in annotations.read_json(path, dict).items():
        if not isinstance(entries, dict) or not all(isinstance(e, dict) for e in entries.values()):
            raise ValueError(f"{path}: {section!r} must hold an object for each name.")
        groups[section] = {
            name: {**entry, "key": key_of(str(entry.get("original_key") or _usual(section, name)))}
            for name, entry in entries.items()
        }
    return groups


def to_json(groups: Groups, features: Mapping[str, Any]) -> dict[str, Any]:
    """Entries whose feature is gone, or has become too narrow, are left out."""
    stored: dict[str, Any] = {section: {} for section in groups}
    for section, entries in groups.items():
        for name, entry in entries.items():
            feature = entry["key"].replace("/", ".")
            if feature in features and (entry.get("end") or 0) <= features[feature]["shape"][0]:
                is_stated = entry.get("original_key") or feature != _usual(section, name)
                own = {key: value for key, value in entry.items() if key != "key"}
                stored[section][name] = own | ({"original_key": feature} if is_stated else {})
    return stored


def _usual(section: str, name: str) -> str:
    """The feature of an entry that names none."""
    usual = {"state": "observation.state", "action": "action", "video": name}
    return usual.get(section, f"{section}.{name}")
