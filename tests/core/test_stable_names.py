"""The stored names of classes and fields never change, wherever the code moves."""

import json
from pkgutil import resolve_name

from kit import ROOT

from sweeps.bundle import Bundle
from sweeps.core.stable_names import LOCATIONS, get_stable_name, map_stored_fields
from sweeps.models.sfcn import SFCN
from sweeps.store.cohorts import CohortMetadata
from sweeps.store.revisions import REVISIONS
from sweeps.store.runs import Run


def describe_schema():
    classes = {name: resolve_name(location) for name, location in LOCATIONS.items()}
    classes |= {"run": Run, "cohort": CohortMetadata, "bundle": Bundle}
    return {name: sorted(map_stored_fields(cls)) for name, cls in sorted(classes.items())}


def test_stored_classes_and_fields_keep_their_names():
    """A new class or field is added to stored_schema.json. An existing entry is never renamed or removed."""
    assert describe_schema() == json.loads((ROOT / "tests/fixtures/stored_schema.json").read_text())


def test_each_location_maps_to_its_stable_name():
    assert [get_stable_name(resolve_name(location)) for location in LOCATIONS.values()] == list(LOCATIONS)
    assert set(REVISIONS) - set(LOCATIONS) == {get_stable_name(SFCN)}  # which YAML files name as any module
