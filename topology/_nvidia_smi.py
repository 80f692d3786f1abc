"""Reads the output of `nvidia-smi topo -m`, as people save it: one host, with a rank on each GPU."""

import re

from ._errors import UsageError
from ._links import Place
from ._model import Topology

MAX_GPUS = 256

# Colour codes, with or without the escape character, which copying from a terminal often drops.
_COLOUR = re.compile(r"(?:\x1b|\^\[)?\[[0-9;]{0,16}m")
_GPU = re.compile(r"GPU[0-9]{1,6}")
_TITLE = re.compile(r"CPU Affinity|NUMA Affinity|GPU NUMA ID|\S+")


def read(text: str) -> Topology:
    """Lines around the matrix, NIC rows and columns, and the legend are skipped."""
    lines = _COLOUR.sub("", text).splitlines() if "GPU" in text else []
    rows = [(number, line.split()) for number, line in enumerate(lines, 1) if "GPU" in line]
    rows = [(number, words) for number, words in rows if _GPU.fullmatch(words[0])]
    headers = [index for index, (_, words) in enumerate(rows) if _is_header(words)]
    if not headers:
        raise UsageError(
            "this is neither a JSON topology nor `nvidia-smi topo -m` output: "
            "no line holds the column titles (GPU0 GPU1 ...), parted by tabs or spaces."
        )
    if len(headers) > 1:
        raise UsageError(f"line {rows[headers[1]][0]} starts a second matrix; keep only one in the file.")
    titles = _TITLE.findall(" ".join(rows[headers[0]][1]))
    gpus = [title for title in titles if _GPU.fullmatch(title)]
    if len(gpus) > MAX_GPUS:
        raise UsageError(f"the matrix has {len(gpus)} GPUs; the limit is {MAX_GPUS}.")
    if titles[: len(gpus)] != gpus or len(set(gpus)) < len(gpus):
        raise UsageError(f"line {rows[headers[0]][0]}: the titles must start with each GPU, once.")

    cells: dict[str, list[str]] = {}
    for number, (name, *row) in rows[headers[0] + 1 :]:
        if len(cells) == len(gpus) and "X" not in row:
            continue  # a remark under the matrix
        if name not in gpus or name in cells:
            raise UsageError(f"line {number}: {name} has {'a second row' if name in cells else 'no column'}.")
        if len(row) < len(gpus):
            raise UsageError(f"line {number}: {name} has {len(row)} links, but there are {len(gpus)} GPUs.")
        if [label == "X" for label in row[: len(gpus)]] != [gpu == name for gpu in gpus]:
            raise UsageError(f"line {number}: the row of {name} must have X in its own column, and no other.")
        cells[name] = row
    for gpu in gpus:
        if gpu not in cells:
            raise UsageError(f"the row of {gpu} is missing. Was the output cut short?")

    labels = [cells[gpu][: len(gpus)] for gpu in gpus]
    places = [Place("localhost", _numa(titles, cells[gpu]), f"cuda:{gpu[3:]}") for gpu in gpus]
    topology = Topology.from_places(places, gpu_links={"localhost": labels})
    for a, row in enumerate(labels):
        for b, label in enumerate(row[:a]):
            if label != labels[b][a]:
                raise UsageError(f"{gpus[a]} to {gpus[b]} is {label}, but the way back is {labels[b][a]}.")
    return topology


def _is_header(words: list[str]) -> bool:
    """A row also starts with a GPU's name, but goes on with link labels, one of them X."""
    if "X" in words:
        return False
    return len(words) == 1 or bool(_GPU.fullmatch(words[1])) or (words[0] == "GPU0" and "Affinity" in words)


def _numa(titles: list[str], row: list[str]) -> int | None:
    """Older drivers have no such column, and some print N/A, a range, or nothing for a cell."""
    cells = dict(zip(titles, row, strict=True)) if len(titles) == len(row) else {}
    cell = cells.get("NUMA Affinity", "")
    return int(cell) if re.fullmatch(r"[0-9]{1,4}", cell) else None
