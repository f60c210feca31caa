"""Times ik_llama.cpp through its own benchmarks, which leave out the loading."""

import functools
import json
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass
class IkLlama:
    folder: Path
    model: Path
    threads: int
    repacks: bool

    def run(self, program: str, *words: object) -> subprocess.CompletedProcess[str]:
        command = [self.folder / program, "-m", self.model, "-t", self.threads, *words]
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)

    def one_stream(self, *sizes: object) -> float:
        report = json.loads(self.run("llama-bench", *sizes, "-rtr", int(self.repacks), "-o", "json").stdout)
        return float(report[0]["samples_ts"][-1])

    def four_streams(self) -> float:
        done = self.run("llama-batched-bench", "-c", 4096, "-npp", 8, "-ntg", 8, "-npl", 4, *["-rtr"] * self.repacks)
        *_, row = (line for line in (done.stdout + done.stderr).splitlines() if line.startswith("|"))
        return float(row.split("|")[8])

    def timer(self, task: str, depth: int) -> Callable[[], float] | None:
        """It gives tokens a second. The programs abort with 16 streams, and cannot time the other tasks."""
        timers: dict[str, Callable[[], float]] = {
            "prefill": lambda: self.one_stream("-p", 512, "-n", 0, "-r", 2),
            "decode": lambda: self.one_stream("-p", 0, "-n", 16, "-r", 2),
            "decode-4": self.four_streams,
            # Only once, since it has to read the long prompt first.
            "deep-decode": functools.cache(lambda: self.one_stream("-p", 0, "-n", 0, "-gp", f"{depth},16", "-r", 1)),
        }
        return timers.get(task)
