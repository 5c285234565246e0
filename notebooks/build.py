"""Run notebooks, and store them with outputs that a repository's page can show.

    python notebooks/build.py               # all of them
    python notebooks/build.py 1 grokking    # those with this number, word or path

The notebooks' own code is untouched, so whoever runs them gets interactive figures. Only the stored copy has pictures.
"""

import argparse
import base64
import io
import os
import sys
import tempfile
import time
from pathlib import Path

import nbformat
import plotly.io
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from PIL import Image

FOLDER = Path(__file__).resolve().parent
PLOTLY = "application/vnd.plotly.v1+json"
WIDTH, HEIGHT, SCALE, COLOURS = 900, 450, 1.5, 256
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


class BuildError(Exception):
    pass


def chosen(names):
    """The notebooks that these numbers, words or paths name, or all of them."""
    ours, paths = sorted(FOLDER.glob("*.ipynb")), []
    for name in names:
        if name.endswith(".ipynb") and Path(name).is_file():
            paths.append(Path(name))
        elif matches := [path for path in ours if f"-{name.removesuffix('.ipynb')}-" in f"-{path.stem}-"]:
            paths += matches
        else:
            raise BuildError(f"No notebook is called {name!r}. There are: {', '.join(path.stem for path in ours)}.")
    return list(dict.fromkeys(paths)) or ours


def run(notebook, folder):
    """Run every cell in a fresh kernel, which writes its files into `folder`."""
    client = NotebookClient(notebook, timeout=None, record_timing=False, resources={"metadata": {"path": folder}})
    return client.execute(env=os.environ | {"PLOTLY_RENDERER": "plotly_mimetype"})


def small_png(path):
    """A picture with a palette, which takes a third of the space."""
    packed = io.BytesIO()
    with Image.open(path) as image:
        image.convert("RGB").quantize(COLOURS, Image.Quantize.MAXCOVERAGE).save(packed, "PNG", optimize=True)
    return packed.getvalue()


def draw(outputs):
    """Replace these plotly figures by pictures. One call draws them all, since each call starts a browser."""
    figures = [{part: output.data[PLOTLY][part] for part in ("data", "layout")} for output in outputs]
    heights = [figure["layout"].get("height", HEIGHT) for figure in figures]
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.png") for number in range(len(figures))]
        plotly.io.write_images(figures, paths, width=WIDTH, height=heights, scale=SCALE, validate=False)
        for output, figure, path in zip(outputs, figures, paths, strict=True):
            title = figure["layout"].get("title", {}).get("text", "Figure")
            output.data = {"image/png": base64.b64encode(small_png(path)).decode(), "text/plain": title}
            output.metadata = {"image/png": {"width": WIDTH}}


def lasting(outputs):
    """The outputs without progress bars and logs, and with each run of printed text in one piece."""
    kept = []
    for output in outputs:
        if output.get("name") == "stderr":
            for line in output.text.splitlines():
                if "Warning: " in line:  # It has a path in it, so only whoever builds gets to see it.
                    print(f"  {line}", file=sys.stderr)
        elif output.get("name") == "stdout" and kept and kept[-1].get("name") == "stdout":
            kept[-1].text += output.text
        elif not any("jupyter.widget" in kind for kind in output.get("data", ())):
            kept.append(output)
    return kept


def make_static(notebook):
    """Leave only text, tables and pictures, and nothing that tells of this machine or this run."""
    notebook.metadata, figures = nbformat.from_dict(METADATA), []
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata["tags"]} if cell.metadata.get("tags") else {}
        if cell.cell_type == "code":
            cell.outputs = lasting(cell.outputs)
            figures += [output for output in cell.outputs if PLOTLY in output.get("data", ())]
    if figures:
        draw(figures)
    return notebook


def build(path):
    """Run one notebook and write it back. If anything fails, the file stays as it was."""
    with tempfile.TemporaryDirectory() as folder:
        text = nbformat.writes(make_static(run(nbformat.read(path, 4), folder)))
    for private in (folder, FOLDER.parent, Path.home() / ".cache"):
        if str(private) in text:
            raise BuildError(f"{path.name} shows the path {private}. Print a relative one, or none.")
    path.write_text(f"{text}\n", encoding="utf-8", newline="\n")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="a notebook's number, a word of its name, or its path")
    try:
        for path in chosen(parser.parse_args(arguments).names):
            print(f"Running {path.name}", flush=True)
            start = time.monotonic()
            build(path)
            print(f"  {path.stat().st_size / 1000:.0f} kB, in {time.monotonic() - start:.0f} seconds")
    except (BuildError, CellExecutionError) as error:
        sys.exit(str(error))
    print("The text quotes the outputs. Read the two together before you commit them.")


if __name__ == "__main__":
    main()
