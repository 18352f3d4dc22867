"""The sizes of slots that settings leave to the device."""

import pytest

from akv.settings import KiB, MiB, Settings, problems_with, staging_of


@pytest.mark.parametrize(
    ("given", "on_host", "on_gpu"),
    [
        ({}, (16 * MiB, 4, 8), (32 * MiB, 4, 4)),
        ({"staging_bytes": 16 * MiB}, (2 * MiB, 4, 64), (2 * MiB, 4, 64)),
        ({"staging_bytes": 1024 * MiB}, (16 * MiB, 32, 8), (32 * MiB, 16, 4)),
        ({"staging_bytes": 8 * KiB, "spare_bytes": 0}, (4 * KiB, 1, 0), (4 * KiB, 1, 0)),
        ({"slot_bytes": 4 * MiB}, (4 * MiB, 16, 32), (4 * MiB, 32, 32)),
        ({"slot_bytes": 256 * MiB}, (256 * MiB, 1, 0), (256 * MiB, 1, 0)),
        ({"peer_quarantine_bytes": 16 * MiB}, (4 * MiB, 16, 32), (4 * MiB, 32, 32)),
        ({"staging_bytes": 0}, (16 * MiB, 0, 0), (32 * MiB, 0, 0)),
    ],
    ids=str,
)
def test_what_is_not_given_suits_the_device_and_what_is(given, on_host, on_gpu):
    settings = Settings(**given)
    assert problems_with(settings) == []
    assert staging_of(settings, on_host=True) == on_host
    assert staging_of(settings, on_host=False) == on_gpu
