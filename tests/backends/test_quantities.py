"""Sizes and durations, as people and manifests write them."""

import pytest

from akv.backends import parse_duration, parse_size

SIZES = {
    128 << 20: ["128Mi", "128MiB", "128 mib", "+128Mi\n", ".125Gi", "1.34217728e+08", "134217728B"],
    10**9: ["1G", "1GB", "1 gb", "1e9", "1E9", "1000M", "1000000k", "0.001T"],
    3 << 49: ["1.5Pi"],
    1 << 60: ["1Ei"],
    10**18: ["1E"],
    0: ["0", "0Mi"],
}
DURATIONS = {
    90: ["90", "90s", "90 s", "1m30s", "1m 30s", "1.5m", "9e1", "+90s\n", "0h1m30.0s"],
    0.5: [".5", "500ms", "500000us", "500000\N{MICRO SIGN}s", "500000000ns"],
    60.007: ["1m7ms"],
    86400: ["24h", "1d"],
    0: ["0", "0s"],
}


@pytest.mark.parametrize(("parse", "table"), [(parse_size, SIZES), (parse_duration, DURATIONS)])
def test_each_spelling_has_its_value(parse, table):
    expected = {text: value for value, texts in table.items() for text in texts}
    assert {text: parse(text) for text in expected} == expected


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("128m", "such as 128Mi, not '128m': in Kubernetes, m means a thousandth"),
        ("2g", "such as 2Gi"),
        ("500K", "such as 500Ki"),
        ("1.5", "have a unit as in 1.5Gi"),
    ],
)
def test_a_size_with_two_readings_is_refused_with_a_hint(text, hint):
    with pytest.raises(ValueError, match=hint):
        parse_size(text)


@pytest.mark.parametrize("parse", [parse_size, parse_duration])
def test_anything_else_is_refused_in_a_short_message(parse):
    wrong = "", "-1", "-1s", "inf", "nan", "1,5", "1e999999999", "1i", "Mi", "s", "1m30", "5MS"
    for text in *wrong, "1" * 10**6, "1s" * 10**6:
        with pytest.raises(ValueError, match=r"^must be a (size|duration) such as .{,120}$"):
            parse(text)
