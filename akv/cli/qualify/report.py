"""The result of a run, as a table and as JSON."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import msgspec

from akv.cli.qualify.records import Host, Row
from akv.cli.terminal import printable


@dataclass
class QualifyReport:
    """What was checked, and on what.

    Attributes:
        hosts: This host, and then the host that listens if there are two.
        address: Where this host's workers listened.
        error: What ended the run before its last check.
    """

    hosts: list[Host]
    mib: int
    ignored: list[str]
    address: str = ""
    rows: list[Row] = field(default_factory=list)
    error: str | None = None

    @property
    def exit_status(self) -> int:
        statuses = {row.status for row in self.rows}
        if "failed" in statuses:
            return 1
        return 2 if self.error or "inconclusive" in statuses else 0

    @property
    def warnings(self) -> list[str]:
        """Say so if a host has RDMA that these results are not about."""
        ports = ", ".join(dict.fromkeys(port for host in self.hosts for port in host.rdma_ports))
        has_rdma = f"a host has RDMA ({ports})" if ports else "a host has RDMA"
        found = {}
        for row in self.rows:
            if row.network == "tcp" and (ports or row.fallback):
                advice = 'set transport = "nixl"' if row.path == "tcp" else "run `akv doctor`"
                found[row.path, row.network] = (
                    f"the path {row.path} ran over TCP although {has_rdma}, so RDMA has NOT been "
                    f"qualified: {row.fallback or advice}"
                )
            elif row.network == "unknown" and ports:
                found[row.path, row.network] = (
                    f"the path {row.path} did not say which network it used, so although "
                    f"{has_rdma}, that may NOT have been qualified"
                )
        return list(found.values())

    def as_json(self) -> dict[str, Any]:
        hosts = msgspec.to_builtins(self.hosts)
        for host in hosts:
            del host["models"], host["address"]
        return {
            "ok": self.exit_status == 0,
            "error": self.error,
            "warnings": self.warnings,
            "mib": self.mib,
            "address": self.address,
            "ignored": self.ignored,
            "hosts": hosts,
            "checks": msgspec.to_builtins(self.rows),
        }

    def lines(self) -> Iterator[str]:
        """Return the text. The other host may have written parts, so they cannot break a line."""
        return (printable(line.replace("\n", " ")).rstrip() for line in self._lines())

    def _lines(self) -> Iterator[str]:
        for host in self.hosts:
            versions = ", ".join(f"{name} {each}" for name, each in host.versions.items())
            yield f"{host.name}: {host.memory}, RDMA ports: {', '.join(host.rdma_ports) or 'none'}"
            yield f"  {versions}"
        checks, cases = (max(len(getattr(row, n)) for row in self.rows) for n in ("check", "case"))
        for way, rows in groupby(self.rows, _way_of):
            yield from ("", way)
            for row in rows:
                status = row.status.upper() if row.status in _BAD else row.status
                yield f"  {row.check:{checks}}  {row.case:{cases}}  {status:8}  {row.detail}"
        yield ""
        yield from (f"WARNING: {warning}" for warning in self.warnings)
        if self.error:
            yield f"The run ended early: {self.error}"
        counts = Counter[str](row.status for row in self.rows)
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        yield f"{VERDICTS[self.exit_status]}: {tally}."


_BAD = "failed", "inconclusive"
VERDICTS = "No guarantee was broken", "A GUARANTEE DOES NOT HOLD", "NOT QUALIFIED"


def _way_of(row: Row) -> str:
    if row.network == "none":
        return f"Path {row.path}, with no connection"
    lanes = f", lanes {', '.join(row.lanes)}" if row.lanes else ""
    return f"Path {row.path}, network {row.network}{lanes}"
