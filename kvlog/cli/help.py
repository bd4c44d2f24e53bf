"""The text of `--help`: an example for each command, and arguments without their Python types."""

from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup

_EXAMPLES = {
    "kvlog": [
        "echo paid | kvlog append ./data orders",
        "kvlog read ./data orders",
        "kvlog read --help",
    ],
    "kvlog append": [
        "echo paid | kvlog append ./data orders --key order-1",
        "kvlog append ./data orders march.jsonl --key-field user.id",
        "kvlog read ./data orders --json | kvlog append ./other orders --json",
    ],
    "kvlog read": [
        "kvlog read ./data orders --last 10",
        "kvlog read ./data orders --key order-1 --json",
        "kvlog read ./data orders --marker billing --peek --limit 1",
        "kvlog read ./data orders --since 2h --json-values | jq .value",
        "kvlog read ./data orders --parquet orders.parquet",
    ],
    "kvlog status": ["kvlog status ./data", "kvlog status ./data orders --json"],
    "kvlog create": [
        "kvlog create ./data clicks --partitions 4 --ttl 7d --compression zstd",
        "kvlog create ./data jobs --max-bytes 500MB --when-full block --delete-when-read",
    ],
    "kvlog configure": [
        "kvlog configure ./data orders",
        "kvlog configure ./data orders --ttl 30d --max-bytes none",
    ],
    "kvlog trim": ["kvlog trim ./data orders"],
    "kvlog compact": ["kvlog compact ./data prices"],
    "kvlog erase": ["kvlog erase ./data orders customer-7 --yes"],
    "kvlog delete": ["kvlog delete ./data orders --yes"],
    "kvlog work": [
        "kvlog work ./data orders tasks:bill --marker billing",
        "kvlog work ./data mail tasks:send --marker mailer --order none --concurrency 20",
    ],
    "kvlog redrive": ["kvlog redrive ./data orders billing"],
    "kvlog verify": ["kvlog verify ./data"],
    "kvlog repair": ["kvlog repair ./data orders"],
    "kvlog copy": ["kvlog copy ./data ./backup", "kvlog copy ./data ./backup orders --as orders-7"],
    "kvlog upgrade": ["kvlog upgrade ./data"],
    "kvlog relay": [
        "kvlog relay ./data shop.db --once",
        "kvlog relay ./data orders shop.db --once",
    ],
    "kvlog serve": [
        "kvlog serve ./data --partitions 4",
        "kvlog serve ./data --host 0.0.0.0 --users users.txt --tls-cert server.pem",
    ],
    "kvlog passwd": ["kvlog passwd users.txt alice"],
    "kvlog markers": ["kvlog markers list ./data"],
    "kvlog markers list": ["kvlog markers list ./data orders"],
    "kvlog markers reset": [
        "kvlog markers reset ./data orders billing --to start",
        "kvlog markers reset ./data orders billing --to end --yes",
    ],
    "kvlog markers skip": ["kvlog markers skip ./data orders billing 0 1041"],
    "kvlog markers delete": ["kvlog markers delete ./data orders billing"],
}


class _WithExamples:
    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        if examples := _EXAMPLES.get(ctx.command_path):
            with formatter.section("Examples" if len(examples) > 1 else "Example"):
                formatter.write("".join(f"  {example}\n" for example in examples))  # not wrapped


class Group(_WithExamples, TyperGroup):
    pass


class Command(_WithExamples, TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [
            piece.removesuffix("}...").strip("{}") for piece in super().collect_usage_pieces(ctx)
        ]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        arguments, options = [], []
        for parameter in self.get_params(ctx):
            if isinstance(parameter, TyperArgument):
                arguments.append((parameter.metavar, parameter.help))
            elif row := parameter.get_help_record(ctx):
                options.append(row)
        for heading, rows in ("Arguments", arguments), ("Options", options):
            with formatter.section(heading):
                formatter.write_dl(rows)
