"""`spot report`: compares several runs on one HTML page."""

import argparse
from collections.abc import Sequence

from spot_jax.errors import SpotError


def run(program: str, arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        program,
        description="Compare finished runs on one self-contained page, with its tables beside it "
        "as Markdown and LaTeX, and its figures as PDF. Runs that differ only in their seed are "
        "averaged.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "runs", nargs="+", metavar="DIR", help="a workdir, a directory of them, or a results.json"
    )
    parser.add_argument(
        "--out", default="report.html", metavar="FILE", help="the page (default: %(default)s)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier report")
    options = parser.parse_intermixed_args(arguments)
    if not options.out.lower().endswith((".html", ".htm")):
        raise SpotError(f"--out must name a file that ends in .html, not '{options.out}'.")

    from spot_jax.report.comparison import build_comparison_page
    from spot_jax.report.stored import read_runs
    from spot_jax.runtime import storage
    from spot_jax.runtime.layout import list_report_files

    output_path = storage.parse_location(options.out)
    paths = [output_path.parent / name for name in list_report_files(output_path.name)]
    for path in paths:
        if path.exists() and not options.overwrite:
            raise SpotError(f"{path} exists. Give another --out, or add --overwrite.")
    build_comparison_page(read_runs(options.runs)).write(output_path.parent, output_path.name)
    print(*filter(storage.exists, paths), sep="\n")
