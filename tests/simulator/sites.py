"""Tells the kinds of sync apart, so that a test can take one away."""

import contextlib
import dis
import functools

import pytest

from kvlog_store.build import COMPILED
from kvlog_store.folder import lane_files, tables
from kvlog_store.fs import disk

uncompiled = pytest.mark.skipif(
    COMPILED, reason="compiled code has no frames and takes no patches; set KVLOG_COMPILE=0"
)
_HELPERS = {module.__file__ for module in (contextlib, disk, lane_files, tables)}


def sync_site(frame, primitive):
    """Names a kind of sync: who wanted it, through which helper, and which of its own it is."""
    helper = None
    while frame.f_code.co_filename in _HELPERS:
        if frame.f_code.co_filename != contextlib.__file__:
            helper = frame.f_code.co_name
        frame = frame.f_back
    if frame.f_back.f_code.co_name == "_sync_tail":  # it serves both checkpoints and appends
        frame, helper = frame.f_back.f_back, "_sync_tail"
    caller = frame.f_code.co_qualname.removesuffix(".<locals>.<lambda>")
    if primitive == "msync":
        return "Tail > msync" if helper == "_sync_tail" else f"{caller.partition('.')[0]} > msync"
    if helper and helper != "sync_mapped":
        return f"{caller} > {helper} > {primitive}"
    number = _lines_of_syncs(frame.f_code, helper or primitive).index(frame.f_lineno)
    return f"{caller} > {primitive}" + (f" {number + 1}" if number else "")


@functools.cache
def _lines_of_syncs(code, primitive):
    steps = dis.get_instructions(code)
    return sorted({step.positions.lineno for step in steps if step.argval == primitive})
