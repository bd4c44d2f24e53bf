from kvlog.cli.arguments import parse_time as parse_time
