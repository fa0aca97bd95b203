"""`python scripts/export.py` and `per-dqn-export`."""

from pathlib import Path

from per_dqn.cli.common import Parser, command, output_file
from per_dqn.run.trust import no_imports_from


@command
def main() -> None:
    parser = Parser(description="Write a run's policy as an ONNX model, preprocessing included.")
    parser.add_policy_arguments()
    parser.add_argument("--output", type=Path, default="policy.onnx", help="default: policy.onnx")
    args = parser.parse_args()
    with no_imports_from(args.run, args.trust):
        from per_dqn.inference.export import export_onnx
        from per_dqn.inference.policy import load_policy

        policy = load_policy(args.run, args.which, trust=args.trust)
        inputs = " and ".join(export_onnx(policy, output_file(args.output)))
    print(f"Wrote the {args.which} policy to {args.output}, with input {inputs} and output action.")
