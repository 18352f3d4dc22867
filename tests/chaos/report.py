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


def build(records, **about):
    """`records` maps each path to its record."""
    report = _figures(records) | about
    report["paths"] = {path: _figures({path: record}) for path, record in records.items()}
    report["failures"] = [text for record in records.values() for text in record.failures]
    spoiled = any(report[name] for name in ("corrupt", "leaked", "wronged", "failures"))
    report["passed"] = not spoiled and report["recovery_p99_s"] <= RECOVERY_WITHIN
    return report


def _figures(records):
    counts, errors, spells, holds, samples = Counter(), Counter(), [], [], defaultdict(list)
    used, owed, delayed = Counter(), [], 0
    for record in records.values():
        used += record.used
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
        "corrupt": counts["corrupt"],
        "leaked": counts["leaked"],
        **recovery.summary([seconds for some in samples.values() for seconds in some]),
        "recoveries_cut_short": sum(not hold.released for hold in holds),
        "longest_hold_s": round(max((hold.stop - hold.start for hold in holds), default=0), 3),
        "mid_write": hits.total(),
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
    rows = [("", {column: column for column in _COLUMNS})]
    rows += [(", ".join(each["used"]) or path, each) for path, each in report["paths"].items()]
    rows += [("all", report)]
    rows += [(f"  {kind}", figures) for kind, figures in report["by_fault"].items()]
    lines = [
        f"{name:<13}" + "".join(f"{row.get(key, ''):>{len(key) + 2}}" for key in _COLUMNS)
        for name, row in rows
    ]
    lines.append(f"links: {report['links']}")
    lines += [f"wronged: {text}" for text in report["wrongs"]]
    lines += [f"failure: {text.splitlines()[0]}" for text in report["failures"]]
    return "\n".join([*lines, "passed" if report["passed"] else "FAILED"])
