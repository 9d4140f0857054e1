#!/usr/bin/env python3
"""Summarises and plots runs from their log.h5, side by side. A run may be live.

    scripts/report.py runs/maskllm
    scripts/report.py runs/a runs/b --png plots --csv series.csv

It prints a summary and writes one self-contained HTML page: report.html in the run's folder or,
for several runs, in the working folder. With --html, --png or --csv it writes only what they name.
"""

import argparse
import sys
from pathlib import Path

from project import InputError, require


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path, help="a folder, or its log.h5")
    parser.add_argument("--html", metavar="FILE", type=Path, help="write the page here")
    parser.add_argument("--png", metavar="FOLDER", type=Path, help="write each plot as a picture")
    parser.add_argument("--csv", metavar="FILE", type=Path, help="write all series, by update")
    parser.add_argument("--summary", action="store_true", help="only print the summary")
    return parser.parse_intermixed_args()


def report(args: argparse.Namespace) -> None:
    from reporting import log, summary

    runs = log.read_runs(args.runs)
    print(summary.as_text(summary.overview(runs)), flush=True)
    if args.summary:
        return
    from reporting import output

    if not (args.html or args.png or args.csv):
        args.html = (runs[0].folder if len(runs) == 1 else Path()) / "report.html"
    print()
    for path, write in [
        (args.csv, output.write_csv),
        (args.png, output.write_pictures),
        (args.html, output.write_page),
    ]:
        if path:
            write(runs, path)
            print(f"wrote {log.printable(str(path))}")


def main() -> int:
    args = parse_arguments()
    require("report", "f90nml", "h5py", "matplotlib")
    try:
        report(args)
    except InputError as error:
        print(error, file=sys.stderr)
        return 2
    except OSError as error:
        print(f"cannot write the report: {error}; name another place", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
