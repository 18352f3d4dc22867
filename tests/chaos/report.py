"""The figures of a run, and its verdict."""

from collections import Counter, defaultdict

from tests.chaos import excuses, recovery
from tests.support.slowdown import SLOWDOWN

RECOVERY_WITHIN = 5.0 * SLOWDOWN
_COLUMNS = [
    "transfers",
    "faults",
    "mid_write",
    "cancellations",
    "spared",
    "wronged",
    "corrupt",
    "leaked",
    "recoveries",
    "recovery_p99_s",
    "recovery_max_s",
]
# What a path must have seen under the faults, or its run says nothing about prefixes.
COVERAGE = ["evicted", "own_hits", "hint_hits", "peer_hits", "cut_short"]
_PREFIX_COLUMNS = ["fetches", "mid_fetch", *COVERAGE]


def build(records, **about):
    """`records` maps each path to its record."""
    report = _figures(records) | about
    report["paths"] = {path: _figures({path: record}) for path, record in records.items()}
    report["failures"] = [text for record in records.values() for text in record.failures]
    report["uncovered"] = [
        f"{name} on {path}"
        for path in records
        for name in COVERAGE
        if not report["paths"][path][name]
    ]
    flaws = "corrupt", "leaked", "wronged", "failures", "uncovered"
    spoiled = any(report[name] for name in flaws)
    report["passed"] = not spoiled and report["recovery_p99_s"] <= RECOVERY_WITHIN
    return report


def _figures(records):
    counts, errors, spells, holds, samples = Counter(), Counter(), [], [], defaultdict(list)
    used, prefixes, owed, delayed = Counter(), Counter(), [], 0
    for record in records.values():
        used += record.used
        prefixes += record.prefixes
        for request in record.patients:
            if not excuses.is_excused(request, record.spells):
                owed.append(request)
                delayed += not request.error and bool(excuses.troubles(request, record.spells))
        counts += record.counts + Counter(leaked=record.leaks.total())
        errors += record.errors
        spells += record.spells
        holds += record.holds.values()
        for hold in record.holds.values():
            seconds = recovery.seconds(hold, record.spells)
            samples[recovery.cause(hold, record.spells)].append(seconds)
    corruptions = [text for record in records.values() for text in record.corruptions]
    faults = Counter(spell.kind for spell in spells)
    hits = Counter(spell.kind for spell in spells if spell.mid_write)
    wrongs = [f"{each.key}, at {each.stop:.3f}: {each.error}" for each in owed if each.error]
    return {
        "used": dict(used),
        "transfers": counts["transfers"],
        "faults": len(spells),
        "spared": len(owed) - len(wrongs),
        "spared_through_a_fault": delayed,
        "wronged": len(wrongs),
        "wrongs": wrongs,
        "corrupt": len(corruptions),
        "corruptions": corruptions,
        "leaked": counts["leaked"],
        **recovery.summary([seconds for some in samples.values() for seconds in some]),
        "recoveries_cut_short": sum(not hold.released for hold in holds),
        "longest_hold_s": round(max((hold.stop - hold.start for hold in holds), default=0), 3),
        "mid_write": hits.total(),
        "mid_fetch": sum(spell.mid_write and spell.in_fetch for spell in spells),
        **{name: prefixes[name] for name in ("fetches", *COVERAGE)},
        "cancellations": counts["cancellations"],
        "rotations": counts["rotations"],
        "errors": dict(errors.most_common()),
        "by_fault": {
            kind: {"faults": faults[kind], "mid_write": hits[kind]}
            | recovery.summary(samples.get(kind, []))
            for kind in sorted({*faults, *samples})
        },
    }


def table(report):
    rows = [(", ".join(each["used"]) or path, each) for path, each in report["paths"].items()]
    rows += [("all", report)]
    by_fault = [(f"  {kind}", figures) for kind, figures in report["by_fault"].items()]
    lines = [*_lines(_COLUMNS, rows + by_fault), *_lines(_PREFIX_COLUMNS, rows)]
    lines.append(f"links: {report['links']}")
    lines += [f"wronged: {text}" for text in report["wrongs"]]
    lines += [f"not covered: {text}" for text in report["uncovered"]]
    lines += [f"failure: {text.splitlines()[0]}" for text in report["failures"]]
    return "\n".join([*lines, "passed" if report["passed"] else "FAILED"])


def _lines(columns, rows):
    for name, row in [("", {column: column for column in columns}), *rows]:
        yield f"{name:<13}" + "".join(f"{row.get(key, ''):>{len(key) + 2}}" for key in columns)
