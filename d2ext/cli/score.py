"""Score saved DOTA Task 1 results, by the DOTA protocol."""

import argparse
from pathlib import Path

from d2ext.cli.data_options import data_options
from d2ext.cli.evaluate import add_scoring_options, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=Path, metavar="TASK1_FOLDER_OR_ZIP")
    add_scoring_options(parser)
    parser.add_argument(
        "--envelopes", action="store_true", help="compare upright envelopes instead of polygons"
    )


def run(args: argparse.Namespace) -> None:
    from d2ext.data.sources import load_source
    from d2ext.evaluation.dota import DotaScorer
    from d2ext.evaluation.model import score_results
    from d2ext.formats.task1 import read_task1

    dataset = load_source(args.data, **data_options(args))
    scorer = DotaScorer(count_difficult=args.count_difficult, envelopes=args.envelopes)
    show(score_results(read_task1(args.results), dataset, scorer), as_json=args.json)
