"""`python scripts/report.py` and `per-dqn-report`."""

from per_dqn.cli.common import Parser, command


@command
def main() -> None:
    parser = Parser(description="Write a page that shows what a run's buffer replayed.")
    parser.add_argument("run", help="the run's folder")
    parser.add_argument("--output", help="default: report.html in that folder")
    parser.add_argument("--force", action="store_true", help="replace a file that is not ours")
    parser.add_trust_argument()
    args = parser.parse_args()
    from per_dqn.analysis.replay_report import write_report

    print(f"Wrote {write_report(args.run, args.output, force=args.force, trust=args.trust)}")
