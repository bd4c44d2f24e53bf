"""Hatch's build hook. A wheel holds every compiled module or none, and its tag says which."""

import os
import sys
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_SCRIPTS = str(Path(__file__).parents[1])
sys.path.insert(0, _SCRIPTS)

from kvlog_build import compiler, modules  # noqa: E402


class CompilingHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        self._work = tempfile.TemporaryDirectory()
        if version == "editable":
            self._compile_on_import(build_data)
        elif modules.wanted() is not False:
            try:
                self._compile_now(build_data)
            except compiler.BuildError as error:
                if modules.wanted():
                    raise
                self.app.display_warning(f"kvlog is installed uncompiled: {error}")

    def finalize(self, version: str, build_data: dict, artifact_path: str) -> None:
        self._work.cleanup()

    def _compile_now(self, build_data: dict) -> None:
        if reason := compiler.obstacle():
            raise compiler.BuildError(reason)
        paths = modules.build_paths(modules.cache_folder() or self._work.name)
        compiler.build(paths)
        for module, path in paths.items():
            build_data["force_include"][path] = module.replace(".", os.sep) + modules.SUFFIX
        build_data.update(pure_python=False, infer_tag=True)

    def _compile_on_import(self, build_data: dict) -> None:
        start = Path(self._work.name, "kvlog_build.pth")
        start.write_text(
            f"{_SCRIPTS}\nimport kvlog_build.checkout; kvlog_build.checkout.install()\n"
        )
        build_data["force_include_editable"][str(start)] = start.name
        requirements = self.metadata.build.requires
        build_data["dependencies"] += [each for each in requirements if each.startswith("cython")]
