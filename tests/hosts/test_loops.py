"""Python can miss the `with` and `finally` around a loop, if a signal's handler raises at its end.

A lock then stays held. Which loops it concerns is read here from this interpreter's bytecode.

| Python | Loop | Cure |
|---|---|---|
| 3.11, 3.12 | A `while` that jumps to the very start of its `try` | Put a statement before it. |
| 3.13, 3.14 | One whose body ends in an `if` | End the body with `continue`. |
| 3.13 | A `while` with a condition | The same. |
| 3.13, 3.14 | A comprehension with an `if` | `list(x for x in xs if x)` |
"""

import ast
import dis
import sys
import types
from pathlib import Path

import kvlog
import kvlog_readers
import kvlog_store

_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp)
_FUNCTIONS = (ast.FunctionDef, ast.Lambda, ast.GeneratorExp)
# The command's process ends after a Ctrl-C, and no handler runs in the others' threads.
_EXEMPT = [
    "kvlog/cli/*",
    "kvlog/kafka/*",
    "kvlog/kafka/*/*",
    "kvlog/scheduler.py",
    "kvlog_readers/supervisor.py",
    "kvlog_readers/workers.py",
]
_ONLY_CATCH = ("contextlib.suppress(", "noting_damage(")


def cleans_up(node, part):
    if isinstance(node, ast.With) and part == "body":
        return not all(ast.unparse(item).startswith(_ONLY_CATCH) for item in node.items)
    if isinstance(node, ast.Try) and part != "finalbody":
        caught = [ast.unparse(handler.type) for handler in node.handlers]
        return bool(node.finalbody) or (part == "body" and "BaseException" in caught)
    return False


def guarded_loops(node, guarded=False):
    """Coroutines are left out: asyncio turns a signal into a cancellation."""
    if guarded and isinstance(node, _LOOPS):
        yield range(node.lineno, node.end_lineno + 1)
    for part, value in ast.iter_fields(node):
        inside = (guarded and not isinstance(node, _FUNCTIONS)) or cleans_up(node, part)
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and not isinstance(child, ast.AsyncFunctionDef):
                yield from guarded_loops(child, inside)


def uncovered_jumps(code):
    table = dis.Bytecode(code).exception_entries
    for step in dis.get_instructions(code):
        if step.opname == "JUMP_BACKWARD" or "POP_JUMP_BACKWARD" in step.opname:
            # Before 3.13 the handler is that of the instruction before the jump's target.
            at = step.offset if sys.version_info >= (3, 13) else step.argval - 2
            if not any(entry.start <= at < entry.end for entry in table):
                yield step.positions.lineno or 0
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType) and not constant.co_name.startswith("<"):
            yield from uncovered_jumps(constant)


def unsafe_lines(source):
    loops = list(guarded_loops(ast.parse(source)))
    jumps = uncovered_jumps(compile(source, "source", "exec"))
    return sorted({line for line in jumps if any(line in loop for loop in loops)})


def test_no_loop_lets_a_signal_skip_its_clean_up():
    roots = [Path(package.__file__).parent for package in (kvlog, kvlog_readers, kvlog_store)]
    found = [
        f"{path.relative_to(root.parent)}:{line}"
        for root in roots
        for path in sorted(root.rglob("*.py"))
        if not any(map(path.match, _EXEMPT))
        for line in unsafe_lines(path.read_text())
    ]
    assert not found, "\n".join(found)
