from kvlog.cli.arguments import parse_count as parse_count
