"""Brings a checkout's compiled modules up to date, as its next `import kvlog` would."""

import os
import sys

from kvlog_build import checkout, compiler, modules

if modules.wanted() is not False:
    if reason := compiler.obstacle():
        print(f"kvlog is not compiled: {reason}", file=sys.stderr)
    elif not all(map(os.path.exists, checkout.build_paths().values())):
        print("compiling kvlog; the first time takes a minute or two", file=sys.stderr)
try:
    checkout.extensions()
except compiler.BuildError as error:
    sys.exit(str(error))
