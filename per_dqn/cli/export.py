"""`python scripts/export.py` and `per-dqn-export`."""

from per_dqn.cli.common import Parser, command


@command
def main() -> None:
    parser = Parser(description="Write a run's policy as an ONNX model, preprocessing included.")
    parser.add_policy_arguments()
    parser.add_argument("--output", default="policy.onnx", help="default: policy.onnx")
    parser.add_argument("--force", action="store_true", help="replace a file that exists")
    args = parser.parse_args()

    from per_dqn.inference.export import export

    inputs = export(args.run, args.output, args.which, force=args.force, trust=args.trust)
    print(f"Wrote the {args.which} policy to {args.output}. Its inputs: {', '.join(inputs)}.")
    print("Use an action only where the output valid is true.")
