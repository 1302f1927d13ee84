"""MkDocs hooks that bring the pages at the root and the examples into the site.

The pages link to each other as files of the repository, so that they also read well there.
"""

import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
# Each file's path in the repository, and in the site.
OUTSIDE = {
    "README.md": "index.md",
    "CONTRIBUTING.md": "contributing.md",
    "CHANGELOG.md": "changelog.md",
} | {f"examples/{path.name}": f"examples/{path.stem}.md" for path in ROOT.glob("examples/*.py")}


def on_files(files: Any, config: Any) -> Any:
    for source, page in OUTSIDE.items():
        text = (ROOT / source).read_text(encoding="utf-8")
        if source.endswith(".py"):
            text = f"# `{source}`\n\n```python\n{text}```\n"
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    folder = "" if page.file.src_uri in OUTSIDE.values() else "docs"

    def in_site(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(folder, link[0]))
        return OUTSIDE.get(target, target.removeprefix("docs/"))

    return re.sub(r"(?<=\]\()[\w./-]+\.(?:md|py|png|svg)(?=[#)])", in_site, markdown)
