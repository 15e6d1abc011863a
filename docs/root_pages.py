"""A MkDocs hook that puts the pages of the repository's root into the site, beside those of docs/."""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent


def on_files(files, config):
    for path in sorted(ROOT.glob("*.md")):
        files.append(File.generated(config, path.name, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, **_):
    return markdown.replace("](docs/", "](").replace("](../", "](")
