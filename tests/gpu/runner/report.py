"""What the stages have found. It is written anew after each result, so that a kill loses none."""

import json
import time
from dataclasses import asdict, dataclass, field

PASSED, FAILED, SKIPPED = "passed", "FAILED", "skipped"


@dataclass
class Result:
    name: str
    verdict: str
    seconds: float
    output: str = ""
    """Shown if it has not passed."""
    markdown: str = ""
    """Always shown."""


@dataclass
class Section:
    device: str
    began: str = field(default_factory=lambda: time.strftime("%Y-%m-%d %H:%M %Z"))
    results: list = field(default_factory=list)
    has_ended: bool = False

    def count(self, verdict):
        return sum(result.verdict == verdict for result in self.results)

    @property
    def verdict(self):
        if not self.has_ended:
            return "NOT FINISHED"
        return FAILED if self.count(FAILED) else PASSED


def fenced(text):
    fence = "`" * 4
    return f"{fence}text\n{text.strip()}\n{fence}"


class Report:
    """It keeps the stages that an earlier command has left in the folder."""

    def __init__(self, folder, order):
        self.path, self._saved, self._order = folder / "report.md", folder / "results.json", order
        self.sections = {}
        if self._saved.exists():
            for name, values in json.loads(self._saved.read_text()).items():
                results = [Result(**each) for each in values.pop("results")]
                self.sections[name] = Section(**values, results=results)

    def write(self):
        for path, text in (
            (self._saved, json.dumps({name: asdict(each) for name, each in self.sections.items()})),
            (self.path, "\n".join(self._lines()) + "\n"),
        ):
            path.with_suffix(".draft").write_text(text)
            path.with_suffix(".draft").replace(path)

    def _lines(self):
        yield "# Roost on this machine\n"
        yield "| stage | on | began | verdict | passed | failed | skipped | seconds |"
        yield "|---|---|---|---|---|---|---|---|"
        for name in self._order:
            if (section := self.sections.get(name)) is None:
                yield f"| {name} | | | not run | | | | |"
                continue
            counts = " | ".join(str(section.count(each)) for each in (PASSED, FAILED, SKIPPED))
            seconds = sum(result.seconds for result in section.results)
            facts = f"{section.device} | {section.began} | {section.verdict}"
            yield f"| {name} | {facts} | {counts} | {seconds:.0f} |"
        for name in filter(self.sections.__contains__, self._order):
            yield f"\n## {name}\n"
            results = self.sections[name].results
            for result in results:
                why = f": {result.output}" if result.verdict == SKIPPED else ""
                yield f"- {result.verdict}, in {result.seconds:.0f} s: `{result.name}`{why}"
            for result in results:
                if result.markdown or result.verdict == FAILED:
                    yield f"\n### {result.name}"
                if result.markdown:
                    yield f"\n{result.markdown.strip()}"
                if result.verdict == FAILED:
                    yield f"\n{fenced(result.output)}"
