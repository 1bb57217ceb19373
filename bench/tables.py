"""Prints a benchmark's result as a table in Markdown, which `figures.py` puts into the manual as it is."""


def print_table(header: list[str], rows: list[list[str]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")
