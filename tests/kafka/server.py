"""`kvlog serve` as a process that can be killed and started again at the same address."""

import re
import subprocess
import sys


class ServerProcess:
    def __init__(self, location, *arguments, port=0, stderr=None):
        self._command = [sys.executable, "-m", "kvlog", "serve", *map(str, (location, *arguments))]
        self._port = port
        self._stderr = stderr
        self.start()

    def start(self):
        command = [*self._command, "--port", str(self._port)]
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=self._stderr, text=True
        )
        with self.process.stdout as output:
            self.greeting = output.readline()
        if not (match := re.search(r"at (\S+:(\d+)) ", self.greeting)):
            raise RuntimeError(f"kvlog serve has ended with status {self.process.wait()}")
        self.address, self._port = match.groups()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def stop(self):
        self.process.terminate()
        return self.process.wait(30)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
