"""`python scripts/export.py` and `per-dqn-export`."""

from pathlib import Path

from per_dqn.cli.common import Parser, command, output_file


@command
def main() -> None:
    parser = Parser(description="Write a run's policy as an ONNX model, preprocessing included.")
    parser.add_policy_arguments()
    parser.add_argument("--output", type=Path, default="policy.onnx", help="default: policy.onnx")
    args = parser.parse_args()

    from per_dqn.inference.export import export_onnx
    from per_dqn.inference.policy import load_policy

    inputs = " and ".join(export_onnx(load_policy(args.run, args.which), output_file(args.output)))
    print(f"Wrote the {args.which} policy to {args.output}, with input {inputs} and output action.")
