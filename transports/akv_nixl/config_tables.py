"""Asking the UCX that NIXL has loaded which settings it knows.

NIXL hides the errors of the settings that it passes on, and its wheel has no `ucx_info`. So this
reads the tables that `ucx_info` does, through the calls of UCX's header `ucs/config/parser.h`.
"""

import ctypes
import difflib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_size_t, c_void_p
from functools import cached_property
from typing import Any

from akv_nixl.ucs import printed

_OK, _NO_SUCH_NAME = 0, -12
_PER_AGENT = re.compile(rb"UCP context|.* (transport|memory domain)")
_WITH_DOCS = 0b101
_LONGEST_VALUE = 1 << 12


class _ListLink(ctypes.Structure):
    _fields_ = (("previous", c_void_p), ("next", c_void_p))


class _ConfigTable(ctypes.Structure):
    _fields_ = (
        ("title", c_char_p),
        ("prefix", c_char_p),
        ("fields", ctypes.POINTER(ctypes.c_byte)),
        ("size", c_size_t),
        ("link", _ListLink),
    )


class UcxConfigTables:
    """UCX's tables of settings. Every call may block, and none changes a setting."""

    def __init__(self, agent: Any) -> None:
        agent.getPluginParams("UCX")  # this loads the plug-in, and UCX with it
        self._ucx = ucx = ctypes.CDLL("libplugin_UCX.so", os.RTLD_NOLOAD)
        for call in "ucp_config_read", "ucs_config_parser_fill_opts", "ucs_config_parser_set_value":
            getattr(ucx, call).restype = ctypes.c_int8  # a ucs_status_t
        config = c_void_p()
        if ucx.ucp_config_read(None, None, byref(config)) != _OK:  # this loads UCX's modules
            raise ValueError("a UCX_* variable or ucx.conf has a bad value, which UCX has logged")
        ucx.ucp_config_release(config)
        self._head = _ListLink.in_dll(ucx, "ucs_config_global_list")

    def default(self, name: str) -> str:
        """Return a setting of the context or of TCP, as the environment and ucx.conf leave it."""
        title = b"tcp transport" if name.startswith("TCP_") else b"UCP context"
        (table,) = (each for each in self._tables() if each.title == title)
        value = ctypes.create_string_buffer(_LONGEST_VALUE)
        with self._options(table) as options:
            field = name.removeprefix("TCP_").encode()
            self._ucx.ucs_config_parser_get_value(
                options, table.fields, field, value, c_size_t(len(value))
            )
        return os.fsdecode(value.value)

    def problem_with(self, name: str, value: str) -> str | None:
        """Return the reason why a setting would have no effect on an agent, or `None`."""
        tables = []
        for table in self._tables():
            with self._options(table) as options:
                status = self._ucx.ucs_config_parser_set_value(
                    options, table.fields, table.prefix, name.encode(), value.encode()
                )
            if status == _OK:
                tables.append(table.title)
            elif status != _NO_SUCH_NAME:
                syntax = re.search(r"# syntax: +(.*)", self._manual.get(name, ""))
                return f"UCX expects {syntax[1] if syntax else 'another value'}"
        if not tables:
            similar = difflib.get_close_matches(name, self._manual, 1)
            hint = f". Did you mean {similar[0]}?" if similar else ""
            return f"UCX has no such setting on this host{hint}"
        if name != "LOG_LEVEL" and not any(map(_PER_AGENT.fullmatch, tables)):
            return f"UCX reads that once, as it loads: set UCX_{name} in the environment"
        return None

    def transports(self) -> set[str]:
        """Return words that may stand in `TLS`: those of its manual, and the loaded transports."""
        titles = (os.fsdecode(table.title) for table in self._tables())
        loaded = {title.split()[0] for title in titles if title.endswith(" transport")}
        return loaded.union(re.findall(r"\w+", self._manual["TLS"]))

    @cached_property
    def _manual(self) -> dict[str, str]:
        """UCX's own documentation of each setting, by name."""
        print_all = self._ucx.ucs_config_parser_print_all_opts
        text = printed(lambda to: print_all(to, b"UCX_", _WITH_DOCS, byref(self._head), None))
        entries = re.findall(r"^((?:#.*\n)+)UCX_(\w+)=", text, re.MULTILINE)
        return {name: comment for comment, name in entries}

    def _tables(self) -> Iterator[_ConfigTable]:
        link = self._head
        while link.next != ctypes.addressof(self._head):
            table = _ConfigTable.from_address(link.next - _ConfigTable.link.offset)
            link = table.link
            if table.fields:
                yield table

    @contextmanager
    def _options(self, table: _ConfigTable) -> Iterator[object]:
        """Yield a scratch copy of a table's values."""
        options = ctypes.create_string_buffer(table.size)
        if self._ucx.ucs_config_parser_fill_opts(options, byref(table), b"UCX_", 1) != _OK:
            raise MemoryError
        try:
            yield options
        finally:
            self._ucx.ucs_config_parser_release_opts(options, table.fields)
