"""`fastrl compare`."""

import json
import sys
from pathlib import Path

from fastrl._config.analysis import CompareSettings
from fastrl._experiments.comparison.cautions import cautions
from fastrl._experiments.comparison.entries import find_entries
from fastrl._experiments.comparison.report import json_entry, table_lines
from fastrl._experiments.comparison.sections import make_sections
from fastrl._utils.errors import log
from fastrl._utils.optional import import_extra


def run(paths: list[str], settings: CompareSettings) -> None:
    entries = find_entries([Path(path).expanduser() for path in paths], settings.labels)
    if settings.output is not None:
        import_extra("matplotlib.figure", "matplotlib", "plot", "a figure")
    sections = make_sections(entries, settings)
    if settings.json:
        print(json.dumps([json_entry(entry, sections) for entry in entries], default=str))
    else:
        print("\n\n".join("\n".join(table_lines(section)) for section in sections))
    sys.stdout.flush()  # The warnings belong below the table.
    for caution in cautions(entries):
        log.warning("%s", caution)
    if settings.output is not None:
        from fastrl._experiments.comparison.drawing import draw

        output = Path(settings.output).expanduser()
        draw(sections).write(output)
        if not settings.json:
            print(f"wrote {output}")
